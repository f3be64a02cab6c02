/* Speaks with a Piper voice and no Python: reads phoneme ids, and writes a WAV file. Ctrl-C cancels the run.
 *
 *     burnish compile en_US-ljspeech-medium.onnx -o model.so
 *     cc examples/speak.c -I. ./model.so -o speak
 *     echo 1 0 20 0 59 0 24 0 120 0 27 0 100 0 2 | ./speak hello.wav 22050
 *
 * The voice's .onnx.json file has its sample rate, and in `phoneme_id_map` the ids. Those above say "hello".
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number) { interrupted = number; }

static int32_t should_stop(void *context) {
    (void)context;
    return interrupted;
}

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static int64_t *read_ids(int64_t *count) {
    int64_t *ids = NULL, id;
    for (*count = 0; scanf("%" SCNd64, &id) == 1; ids[(*count)++] = id)
        if (!(ids = realloc(ids, (size_t)(*count + 1) * sizeof *ids))) die("out of memory");
    if (!feof(stdin) || !*count) die("the input must be phoneme ids, with spaces between them");
    return ids;
}

/* WAV's numbers are little-endian. */
static void put(FILE *file, uint32_t value, int bytes) {
    for (int i = 0; i < bytes; i++) fputc(value >> 8 * i & 255, file);
}

/* Writes one channel of 16-bit samples. */
static void write_wav(const char *path, const float *samples, uint32_t count, uint32_t rate) {
    FILE *file = fopen(path, "wb");
    if (!file) die("cannot create the WAV file");
    fputs("RIFF", file);
    put(file, 36 + 2 * count, 4);
    fputs("WAVEfmt ", file);
    put(file, 16, 4);       /* the length of this chunk */
    put(file, 1, 2);        /* PCM */
    put(file, 1, 2);        /* channels */
    put(file, rate, 4);     /* samples a second */
    put(file, 2 * rate, 4); /* bytes a second */
    put(file, 2, 2);        /* bytes a sample */
    put(file, 16, 2);       /* bits a sample */
    fputs("data", file);
    put(file, 2 * count, 4);
    for (uint32_t i = 0; i < count; i++) {
        float clipped = samples[i] > 1 ? 1 : samples[i] > -1 ? samples[i] : -1;
        put(file, (uint32_t)(int32_t)(clipped * 32767), 2);
    }
    if (ferror(file) | fclose(file)) die("cannot write the WAV file");
}

int main(int argc, char **argv) {
    if (argc != 3 || atoi(argv[2]) < 1) die("usage: speak OUTPUT.wav SAMPLE_RATE < IDS");
    int64_t count, *ids = read_ids(&count);
    float scales[] = {0.667f, 1.0f, 0.8f}; /* noise in the sound, slowness, and noise in the durations */
    const int64_t ids_shape[] = {1, count}, one[] = {1}, three[] = {3};
    const burnish_tensor inputs[] = {
        {ids, BURNISH_INT64, 2, ids_shape},
        {&count, BURNISH_INT64, 1, one},
        {scales, BURNISH_FLOAT32, 1, three},
    };
    burnish_tensor audio = {0}; /* only the run finds its length, so the session supplies the memory */

    burnish_error error;
    burnish_session *session;
    if (model_session_create(0, &session, &error)) die(error.message);
    signal(SIGINT, on_interrupt);
    if (model_session_run_until(session, inputs, 3, &audio, 1, should_stop, NULL, &error)) die(error.message);
    write_wav(argv[1], audio.data, (uint32_t)audio.shape[audio.rank - 1], (uint32_t)atoi(argv[2]));

    model_session_destroy(session);
    free(ids);
    return 0;
}
