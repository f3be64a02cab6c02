/* Replaces the runtime's `make_room`, so that a buffer or a late output has exactly its size and touches a page that
 * faults: at its end in a session's odd runs, and at its start in the even ones. Include it after the runtime. */

static int32_t guarded_room(run_state *run, const brt_place *place, void **data, burnish_error *error) {
    burnish_session *session = (burnish_session *)run;
    pages *block = place->space == BRT_BUFFER ? &session->buffers[place->at] : &session->outputs[place->at].owned;
    const int64_t bytes = brt_max(run->values[place->late_bytes], 0), page = sysconf(_SC_PAGESIZE);
    if (bytes > 1 << 30) return fail(error, BURNISH_NO_RESOURCES, "a tensor is too large for a test");
    const int64_t inner = (bytes / page + 1) * page, offset = session->runs % 2 ? page + inner - bytes : page;
    if (!block->mapping || block->bytes != bytes || block->data != (char *)block->mapping + offset) {
        char *mapping = mmap(NULL, (size_t)(inner + 2 * page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapping == MAP_FAILED || mprotect(mapping + page, (size_t)inner, PROT_READ | PROT_WRITE)) abort();
        memset(mapping + page, 0xff, (size_t)inner); /* as floats, NaNs: reading what was never written shows too */
        if (block->mapping) memcpy(mapping + offset, block->data, (size_t)brt_min(bytes, block->bytes));
        release(block);
        *block = (pages){mapping + offset, bytes, mapping, (size_t)(inner + 2 * page)};
    }
    *data = block->data;
    return BURNISH_OK;
}
