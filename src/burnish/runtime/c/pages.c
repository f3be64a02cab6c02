/* Blocks of memory that a session keeps from one run to the next. */
#include <inttypes.h>

enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };

/* Memory straight from the operating system. Unlike malloc's, it returns there when it is freed, and can use huge pages. */
typedef struct {
    char *data; /* aligned, within the mapping */
    int64_t bytes;
    void *mapping;
    size_t mapped_bytes;
} pages;

/* `mapping` is cleared first and set last, since another thread may fork at any moment. */
static void release(pages *pages) {
    void *mapping = __atomic_exchange_n(&pages->mapping, NULL, __ATOMIC_SEQ_CST);
    if (mapping) os_unmap(mapping, pages->mapped_bytes);
    memset(pages, 0, sizeof *pages);
}

/* Makes `pages` at least `bytes` long. It never shrinks, and if it grows its contents are lost. */
static int32_t reserve(pages *pages, int64_t bytes, burnish_error *error) {
    if (pages->mapping && bytes <= pages->bytes) return BURNISH_OK;
    release(pages);
    size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : PAGE;
    size_t usable = ((size_t)bytes + alignment - 1) / alignment * alignment;
    void *mapping = (uint64_t)bytes < SIZE_MAX - 2 * HUGE_PAGE ? os_map(usable + alignment) : NULL;
    if (!mapping)
        return fail(error, BURNISH_NO_RESOURCES, "cannot allocate %" PRId64 " bytes of memory for these shapes", bytes);
    pages->mapped_bytes = usable + alignment;
    pages->data = (char *)mapping + -(uintptr_t)mapping % alignment;
    pages->bytes = (int64_t)usable;
    __atomic_store_n(&pages->mapping, mapping, __ATOMIC_SEQ_CST);
    if (alignment == HUGE_PAGE) os_prefer_huge_pages(pages->data, usable);
    return BURNISH_OK;
}

/* Like `reserve`, but the contents are kept. It leaves room to spare, since a loop may ask for more in each iteration. */
static int32_t grow(pages *block, int64_t bytes, burnish_error *error) {
    if (block->mapping && bytes <= block->bytes) return BURNISH_OK;
    pages larger = {0};
    if (reserve(&larger, brt_max(bytes, 2 * block->bytes), NULL)) {
        int32_t status = reserve(&larger, bytes, error);
        if (status) return status;
    }
    if (block->mapping) memcpy(larger.data, block->data, (size_t)block->bytes);
    release(block);
    void *mapping = larger.mapping;
    larger.mapping = NULL;
    *block = larger;
    __atomic_store_n(&block->mapping, mapping, __ATOMIC_SEQ_CST);
    return BURNISH_OK;
}

static void swap_pages(pages *first, pages *second) {
    pages other = *first;
    *first = *second;
    *second = other;
}
