/* One view of a model's files, whatever their format: tensors as byte ranges, settings as JSON.
 *
 * Opening reads headers only, and checks every range against its file. A catalog never changes once open, so
 * any thread may read it. */
#pragma once

#include "base/array.h"
#include "base/dtype.h"
#include "base/json/json.h"

enum format { FORMAT_GGUF, FORMAT_SAFETENSORS };

enum { TENSOR_RANK_LIMIT = 6 };

struct tensor {
    const char *name;
    enum dtype type;                   /* DTYPE_UNSUPPORTED is an error only for whoever needs the tensor */
    const char *type_name;             /* as the format calls it */
    uint32_t rank;                     /* at least 1: a scalar has the shape [1] */
    uint64_t shape[TENSOR_RANK_LIMIT]; /* outermost first; the last is the length of a row; none is 0 */
    uint32_t file;
    uint64_t offset, bytes; /* from the start of the file; safetensors need not align them */
    /* For bare codes. The shape is then that of the weights, and `bytes` are those of the codes alone. */
    const struct tensor *scales, *biases;
    struct grouping grouping;
    bool is_plane; /* it holds another tensor's scales or biases */
};

/* With its scales and biases. */
static inline uint64_t tensor_bytes(const struct tensor *tensor)
{
    return tensor->bytes + (tensor->scales ? tensor->scales->bytes : 0) +
           (tensor->biases ? tensor->biases->bytes : 0);
}

struct catalog_file {
    char *path;
    int fd;
    uint64_t size;
};

struct catalog {
    enum format format;
    char *path; /* the first shard, or the checkpoint's folder */
    struct catalog_file *files;
    size_t file_count;
    struct tensor *tensors; /* sorted by name; not NULL even if there are none */
    size_t tensor_count;
    /* config.json, or GGUF metadata under its own dotted keys. GGUF arrays whose keys start with
     * "tokenizer.ggml." are too big for JSON: see catalog_read_array. What config.json says of a
     * quantization that the tensors now describe is taken out, and Ollama's names become llama.cpp's. */
    json_object *settings;
    bool headers_only; /* the weights are still on the hub: the files have their sizes there, and end early */
    struct catalog_private *private;
};

/* `path` is a GGUF file (any shard), a checkpoint folder, or a safetensors file in one. A folder may also
 * hold one GGUF model, or only a tokenizer. */
struct catalog *catalog_open(const char *path, sl_error *error);

/* The same for a path that hub_peek gave. `headers` may be NULL, and is not used afterwards. Unless
 * `room` is 0, needing more bytes of memory than that is SL_ERROR_BUDGET. */
struct headers;
struct catalog *catalog_peek(const char *path, struct headers *headers, uint64_t room, sl_error *error);
void catalog_close(struct catalog *catalog);

/* NULL when there is no such tensor. */
const struct tensor *catalog_find(const struct catalog *catalog, const char *name);

/* The heap that the catalog holds. The same files always give the same figure. */
uint64_t catalog_bytes(const struct catalog *catalog);

uint64_t catalog_file_bytes(const struct catalog *catalog);

/* Mixes `seed` with what changes when the model's files or settings do. It reads no weights. */
uint64_t catalog_fingerprint(const struct catalog *catalog, uint64_t seed);

/* Whether a checkpoint's folder has this file. */
bool catalog_has_file(const struct catalog *catalog, const char *name);

/* A checkpoint's other files, such as "tokenizer.json". One that is missing, as all are for GGUF, is no
 * error: it leaves out->items or *out NULL. */
bool catalog_read_text(const struct catalog *catalog, const char *name, struct string *out, sl_error *error);
bool catalog_read_json(const struct catalog *catalog, const char *name, json_object **out, sl_error *error);

enum catalog_element { CATALOG_STRINGS, CATALOG_INTEGERS, CATALOG_FLOATS };

/* A GGUF array. Only the members for the kind that was asked for are set. */
struct catalog_array {
    size_t count;
    char *text; /* string i is text[starts[i]] up to text[starts[i + 1]], with no terminator */
    uint32_t *starts;
    int32_t *integers;
    float *floats;
};

/* Reads one of the "tokenizer.ggml." arrays from the file. One that is missing has a count of zero. */
bool catalog_read_array(const struct catalog *catalog, const char *key, enum catalog_element element,
                        struct catalog_array *out, sl_error *error);
void catalog_array_free(struct catalog_array *array);
