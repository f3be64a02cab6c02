/* Prints the quota that the runtime reads from the membership file and the mount point that it is given. */
#include "runtime.c"

int main(int count, char **arguments) { return count != 3 || printf("%d", quota_cores(arguments[1], arguments[2])) < 0; }
