/* How many cores this process can keep busy: its affinity, cut down by any container quota. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* How many of the first two numbers in folder/name could be read. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

/* One control group's quota in cores, rounded up, or INT_MAX. Version 2 writes "max" for none, and version 1 "-1". */
static int group_quota(const char *folder) {
    long long quota, period, unused;
    if (read_numbers(folder, "cpu.max", &quota, &period) != 2 &&
        (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) != 1 ||
         read_numbers(folder, "cpu.cfs_period_us", &period, &unused) != 1))
        return INT_MAX;
    return quota > 0 && period > 0 ? (int)brt_min((quota - 1) / period + 1, INT_MAX) : INT_MAX;
}

/* The tightest quota on the groups that the file `membership` lists, and on their ancestors.
 * In a container the listed group may not exist under `mount`, whose root then stands for it. */
static int quota_cores(const char *membership, const char *mount) {
    int cores = INT_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) return cores;
    char line[PATH_MAX], folder[PATH_MAX], padded[PATH_MAX + 2];
    while (fgets(line, sizeof line, file)) { /* number:controllers:group */
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        group[strcspn(group, "\n")] = '\0';
        snprintf(padded, sizeof padded, ",%s,", controllers);
        if (*controllers && !strstr(padded, ",cpu,")) continue;
        if (snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group) >= (int)sizeof folder) continue;
        for (char *end = folder + strlen(folder); end >= folder + strlen(mount); end--) {
            if (*end != '/' && *end != '\0') continue;
            *end = '\0';
            cores = (int)brt_min(cores, group_quota(folder));
        }
    }
    fclose(file);
    return cores;
}

static int usable_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    return (int)brt_max(brt_min(cores, quota_cores("/proc/self/cgroup", "/sys/fs/cgroup")), 1);
}
