/* Filling in a catalog: what the readers of all formats share. Only format/ uses this header.
 *
 * For each file, a reader calls builder_add_file, then builder_add_tensor for each tensor, then
 * builder_end_file. Model files are untrusted, so these check every name, count and range. */
#pragma once

#include "base/arith.h"
#include "base/file.h"
#include "format/catalog.h"

enum { TENSOR_LIMIT = 1 << 20, TENSOR_NAME_LIMIT = 1024 };

#define UNLIMITED_ROOM UINT64_MAX

struct builder {
    struct catalog *catalog;
    struct hub_headers *headers; /* fetches the files from the hub as they are read; or NULL */
    uint64_t room;               /* the bytes of memory that opening may still take */
    size_t file_capacity, tensor_capacity;
    sl_error *error;
};

/* Sets the error "PATH is damaged: CAUSE; download it again". */
__attribute__((format(printf, 3, 4))) void builder_damaged(sl_error *error, const char *path,
                                                           const char *format, ...);
#define DAMAGED(...) (builder_damaged(__VA_ARGS__), false)

/* These fail with SL_ERROR_BUDGET if `bytes` is more than the room. builder_charge also subtracts it. */
bool builder_check_room(uint64_t room, uint64_t bytes, sl_error *error);
bool builder_charge(struct builder *b, uint64_t bytes);

/* Fails, listing what is missing, unless every shard exists. `folder` is NULL if `shards` are paths. */
bool builder_check_shards(const char *model, const char *folder, const struct names *shards, sl_error *error);

/* Opens the next file, and checks that it is of the catalog's format. The result is valid until another file
 * is added. */
const struct catalog_file *builder_add_file(struct builder *b, const char *path);

/* Adds a tensor of the latest file. The name is copied, and `type` is looked up from `type_name`. The offset
 * is relative to the file's data section. */
bool builder_add_tensor(struct builder *b, struct tensor tensor, size_t name_length);

/* Makes the offsets of the latest file's tensors absolute, and checks that the tensors lie inside the file
 * and do not overlap. */
bool builder_end_file(struct builder *b, uint64_t data_start);

/* Multiplies the dimensions. Returns false on overflow. */
bool builder_count_elements(const struct tensor *tensor, uint64_t *count);

/* sniff.c: fails, naming what the file is instead, unless it is of this format. */
bool sniff_expect(const struct catalog_file *file, enum format format, sl_error *error);

/* sniff.c: fails if the text is a Git LFS pointer or an HTML page, as a failed download leaves. */
bool sniff_check_download(const char *path, const char *text, size_t length, sl_error *error);

/* gguf.c: fills in an empty catalog from a GGUF model. `path` is its only file, or any of its shards. */
bool gguf_read(struct builder *b, const char *path);

/* ollama_compat.c: translates a GGUF catalog from Ollama's conventions to llama.cpp's, and leaves any other
 * unchanged. It renames tensors, so it must run before they are sorted. */
bool ollama_translate(struct catalog *catalog, sl_error *error);

/* safetensors.c: adds one file and its tensors. */
bool safetensors_read(struct builder *b, const char *path);

/* quantized.c: gives each quantized tensor of a checkpoint its real type and shape, and its scales and
 * biases. The tensors must be sorted. An unknown quantization method stays in the settings, and is
 * refused only when the weights are needed. */
bool quantized_attach_scales(struct catalog *catalog, sl_error *error);
