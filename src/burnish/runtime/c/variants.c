/* Chooses among a library's variants: the same model, compiled for several instruction sets. */
#define VARIANT_VARIABLE "BURNISH_VARIANT"

/* Finds the first variant that this CPU can run. If there is none, the error is that of the last, which needs least. */
static int32_t best_variant(const brt_program **program, burnish_error *error) {
    for (; (*program)->next; *program = (*program)->next)
        if (!brt_require_features((*program)->features, NULL)) return BURNISH_OK;
    return brt_require_features((*program)->features, error);
}

int32_t brt_check_cpu(const brt_program *program, burnish_error *error) { return best_variant(&program, error); }

/* Moves `program` from the library's first variant to the one that a new session runs. */
static int32_t choose_variant(const brt_program **program, burnish_error *error) {
    const char *forced = os_variable(VARIANT_VARIABLE);
    if (!forced || !*forced) return best_variant(program, error);
    const brt_program *named = *program;
    while (named && strcmp(named->variant, forced) != 0) named = named->next;
    if (!named) {
        fail(error, 0, "$" VARIANT_VARIABLE " is '%.100s', and the library has only:", forced);
        for (named = *program; named; named = named->next) append(error, " %s", named->variant);
    } else if (brt_require_features(named->features, NULL)) {
        fail(error, 0, "$" VARIANT_VARIABLE " is '%s', which needs CPU features that this machine lacks:", forced);
        append_missing(named->features, error);
    } else {
        *program = named;
        return BURNISH_OK;
    }
    append(error, "; unset it, or name another variant");
    return BURNISH_WRONG_CPU;
}
