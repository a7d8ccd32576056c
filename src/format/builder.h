/* Filling in a catalog: what the readers of all formats share. */
#pragma once

#include "base/arith.h"
#include "base/path.h"
#include "format/catalog.h"
#include "format/room.h"
#include "hub/headers.h"

enum { TENSOR_LIMIT = 1 << 20, TENSOR_NAME_LIMIT = 1024 };

/* A GGUF array that stays in the first file until it is asked for. */
struct deferred_array {
    char *key;
    uint32_t type;
    uint64_t count, offset, bytes;
};

struct deferred_arrays ARRAY_OF(struct deferred_array);

struct catalog_private {
    size_t file_capacity, tensor_capacity;
    struct deferred_arrays arrays;
    struct headers *headers; /* that fetch the files while they are opened, or NULL */
    uint64_t *room;          /* likewise only while they are opened */
};

/* Reports damage to a file, with the remedy that all damage has. */
__attribute__((format(printf, 3, 4))) void builder_damaged(sl_error *error, const char *path,
                                                           const char *format, ...);
#define DAMAGED(...) (builder_damaged(__VA_ARGS__), false)

/* Fails, with a list, unless all the files of a model are there. `folder` is NULL if they are paths. */
bool builder_check_present(const char *model, const char *folder, const struct names *files, sl_error *error);

/* Whether there is room to read one of a folder's files, if it has that. */
bool builder_can_read(const struct catalog *catalog, const char *folder, const char *name, sl_error *error);

/* Opens the next file. The result is valid until another is added. */
const struct catalog_file *builder_add_file(struct catalog *catalog, const char *path, sl_error *error);

/* Adds a tensor of the latest file. Its name is copied and its type follows from its type_name. Its offset
 * counts from the file's data section until builder_place_tensors. */
bool builder_add_tensor(struct catalog *catalog, struct tensor tensor, size_t name_length, sl_error *error);

/* Ends the latest file: checks that its tensors lie inside it and apart. */
bool builder_place_tensors(struct catalog *catalog, uint64_t data_start, sl_error *error);

/* Sorts the tensors and checks that their names differ. */
bool builder_finish(struct catalog *catalog, sl_error *error);

/* The product of the dimensions. False on overflow. */
bool builder_count_elements(const struct tensor *tensor, uint64_t *count);
