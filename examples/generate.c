/* Generates with a language model and no Python: takes token ids, and prints the ids of the likeliest that follow.
 *
 *     burnish compile smollm2/model.onnx -o model.so
 *     cc examples/generate.c -I. ./model.so -o generate
 *     ./generate 20 504 3575 282 4649 314
 *
 * The first number is how many tokens to generate. The others are the prompt, here "The capital of France is".
 * The model is as onnxruntime-genai's builder writes it for a CPU, so that its caches can be updated in place.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { PIECE = 128 }; /* tokens in one run, which bounds the working memory */
enum { BATCH, HEADS, TOKENS, HEAD_SIZE, CACHE_RANK };

typedef struct {
    burnish_session *session;
    burnish_tensor *inputs, *outputs, *ids, *mask, *logits;
    int64_t ids_shape[2], mask_shape[2], logits_shape[3], (*cache_shapes)[CACHE_RANK];
} decoder;

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static void *zeros(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    if (!memory) die("out of memory");
    return memory;
}

static int64_t number(const char *text) {
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (errno || end == text || *end || value < 0 || value > INT32_MAX) die("an argument is not a whole number from 0");
    return value;
}

/* Gives a cache one buffer, as both input and output, with room for the whole sequence. */
static void bind_cache(decoder *self, int output, int input, int64_t capacity) {
    const burnish_tensor_info *past = model_input_info(input), *present = model_output_info(output);
    if (past->rank != CACHE_RANK || past->dtype != BURNISH_FLOAT32) die("this example takes 4-D float32 caches only");
    int64_t *shape = self->cache_shapes[output];
    /* The input may leave a size free that the output fixes. */
    for (int axis = 0; axis < CACHE_RANK; axis++) shape[axis] = (past->shape[axis] < 0 ? present : past)->shape[axis];
    if (shape[HEADS] < 0 || shape[HEAD_SIZE] < 0) die("the size of a cache's heads is not fixed");
    shape[BATCH] = 1;
    shape[TOKENS] = capacity;
    float *data = zeros(shape[HEADS] * capacity * shape[HEAD_SIZE], sizeof(float));
    self->inputs[input] = self->outputs[output] = (burnish_tensor){data, BURNISH_FLOAT32, CACHE_RANK, shape};
}

static void open_decoder(decoder *self, int64_t capacity) {
    self->inputs = zeros(model_input_count(), sizeof(burnish_tensor));
    self->outputs = zeros(model_output_count(), sizeof(burnish_tensor));
    self->cache_shapes = zeros(model_output_count(), sizeof *self->cache_shapes);
    for (int i = 0; i < model_output_count(); i++) {
        const burnish_tensor_info *info = model_output_info(i);
        if (model_output_shares(i) >= 0) {
            bind_cache(self, i, model_output_shares(i), capacity);
        } else if (!strcmp(info->name, "logits") && info->dtype == BURNISH_FLOAT32 && info->rank == 3) {
            self->logits = &self->outputs[i];
            self->logits_shape[2] = info->shape[2];
        } else {
            self->outputs[i].data = BURNISH_UNWANTED;
        }
    }
    for (int i = 0; i < model_input_count(); i++) {
        const char *name = model_input_info(i)->name;
        if (!strcmp(name, "input_ids")) self->ids = &self->inputs[i];
        else if (!strcmp(name, "attention_mask")) self->mask = &self->inputs[i];
        else if (!self->inputs[i].data) die("the model has an input that is neither ids, a mask nor a cache in place");
    }
    if (!self->ids || !self->mask || !self->logits || self->logits_shape[2] < 1) die("the model is no decoder");

    int64_t *ones = zeros(capacity, sizeof(int64_t));
    for (int64_t i = 0; i < capacity; i++) ones[i] = 1;
    *self->ids = (burnish_tensor){NULL, BURNISH_INT64, 2, self->ids_shape};
    *self->mask = (burnish_tensor){ones, BURNISH_INT64, 2, self->mask_shape};
    *self->logits = (burnish_tensor){NULL, BURNISH_FLOAT32, 3, self->logits_shape};
    self->ids_shape[0] = self->mask_shape[0] = self->logits_shape[0] = 1;

    burnish_error error;
    if (model_session_create(0, &self->session, &error) != BURNISH_OK) die(error.message);
}

static void close_decoder(decoder *self) {
    model_session_destroy(self->session);
    for (int i = 0; i < model_input_count(); i++)
        if (&self->inputs[i] != self->ids) free(self->inputs[i].data);
    free(self->inputs);
    free(self->outputs);
    free(self->cache_shapes);
}

/* Appends tokens[start:end] to the caches. The mask's length tells the model how much of them is in use. */
static void run(decoder *self, int64_t *tokens, int64_t start, int64_t end, void *logits) {
    self->ids->data = tokens + start;
    self->ids_shape[1] = self->logits_shape[1] = end - start;
    self->mask_shape[1] = end;
    self->logits->data = logits;
    burnish_error error;
    if (model_session_run(self->session, self->inputs, model_input_count(), self->outputs, model_output_count(), &error))
        die(error.message);
}

static int64_t likeliest(const float *logits, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (logits[i] > logits[best]) best = i;
    return best;
}

int main(int argc, char **argv) {
    if (argc < 3) die("usage: generate COUNT ID...");
    int64_t length = argc - 2, total = length + number(argv[1]);
    int64_t *tokens = zeros(total, sizeof(int64_t));
    for (int64_t i = 0; i < length; i++) tokens[i] = number(argv[i + 2]);

    decoder self = {0};
    open_decoder(&self, total);
    int64_t vocabulary = self.logits_shape[2];
    float *logits = zeros(vocabulary, sizeof(float));
    /* The model may not notice: a quantised embedding gives zeros for such an id. */
    for (int64_t i = 0; i < length; i++)
        if (tokens[i] >= vocabulary) die("a token id is out of range");

    /* Of the prompt, only the last token's logits are needed. */
    for (int64_t start = 0; start < length - 1; start += PIECE)
        run(&self, tokens, start, start + PIECE < length - 1 ? start + PIECE : length - 1, BURNISH_UNWANTED);
    for (; length < total; length++) {
        run(&self, tokens, length - 1, length, logits);
        tokens[length] = likeliest(logits, vocabulary);
        printf("%" PRId64 "%c", tokens[length], length + 1 < total ? ' ' : '\n');
        fflush(stdout);
    }

    close_decoder(&self);
    free(logits);
    free(tokens);
    return 0;
}
