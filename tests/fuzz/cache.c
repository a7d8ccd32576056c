/* The files that Sluice keeps for itself. They have checksums, so the input is JSON that says what Sluice is
 * to save, and how the files are then damaged. What loads must be what was saved, and be safe to use. */
#include "fuzz.h"

#include "base/file.h"
#include "kv/prefix/tree.h"
#include "plan/prediction.h"
#include "spec/stats.h"
#include "support.h"
#include "tiny_model.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KEY = 7, PAGE_LIMIT = 6 };

/* Lists in the input are of rows of numbers. What is missing is NULL, which reads as zero. */
static json_object *cell(const json_object *rows, size_t row, size_t column)
{
    json_object *cells = json_object_array_get_idx(rows, row);
    return column < json_length(cells) ? json_object_array_get_idx(cells, column) : NULL;
}

static uint64_t number(const json_object *rows, size_t row, size_t column)
{
    return json_object_get_uint64(cell(rows, row, column));
}

/* "values": [[index, number], ...] */
static void set_values(const json_object *input, void *object, size_t size)
{
    const json_object *rows = json_member(input, "values");
    for (size_t i = 0; i < json_length(rows); i++)
        memcpy((char *)object + number(rows, i, 0) % (size / sizeof(double)) * sizeof(double),
               &(double){json_object_get_double(cell(rows, i, 1))}, sizeof(double));
}

/* "damage": [[file, offset, byte], ...]. A byte above 255 ends the file there. */
static void damage(const json_object *input, const char *folder)
{
    const json_object *rows = json_member(input, "damage");
    sl_error error;
    struct names files = {0};
    path_list(folder, &files, &error);
    for (size_t i = 0; files.count && i < json_length(rows); i++) {
        char *path = strdup(path_join(folder, files.items[number(rows, i, 0) % files.count]).text);
        uint64_t byte = number(rows, i, 2);
        off_t offset = (off_t)(number(rows, i, 1) % (64 * KIB));
        int fd = path ? open(path, O_WRONLY) : -1;
        REQUIRE(fd >= 0 && (byte > 255 ? ftruncate(fd, offset) == 0 : pwrite(fd, &byte, 1, offset) == 1));
        close(fd);
        free(path);
    }
    names_free(&files);
}

static bool same_bytes(const void *a, const void *b, size_t size)
{
    return memcmp(a, b, size) == 0;
}

static bool try_costs(const json_object *input, const char *folder)
{
    struct spec_stats saved, loaded;
    spec_stats_init(&saved);
    curve_init(&saved.costs->target,
               (struct latency_prior){.busy = 0.1, .row_share = 0.1, .dense_reads = 0.2, .misses = 0.05});
    set_values(input, &saved, sizeof saved);
    spec_stats_save(&saved, KEY);
    damage(input, folder);
    if (!spec_stats_load(&loaded, KEY))
        return false;
    REQUIRE(same_bytes(&saved, &loaded, sizeof saved));
    double seconds[CURVE_ROW_LIMIT + 1];
    curve_observe(&loaded.costs->target, (struct pass_timing){5, 0.3, 0.1});
    curve_predict(&loaded.costs->target, 1, seconds);
    acceptance_learn(&loaded.greedy.acceptance_model,
                     (struct draft_features[ORIGINS]){{.given = true}, {.given = true}}, true);
    return true;
}

static bool try_speeds(const json_object *input, const char *folder, struct model_layout *layout)
{
    struct machine saved = machine_nominal(1);
    saved.expires = INFINITY;
    set_values(input, &saved, sizeof saved);
    machine_save(&saved, 1, NULL);
    damage(input, folder);
    struct planner planner = {.layout = layout, .budget = GIB, .threads = 1, .context_window = 128};
    if (!machine_load(&planner.machine, 1, NULL))
        return false;
    REQUIRE(same_bytes(&saved, &planner.machine, sizeof saved));
    sl_error error = {0};
    return explained(prediction_make(&planner, 100, &(sl_prediction){0}, &error), &error);
}

/* "pages": [[earlier page, depth, tokens, token, kind], ...]. A page is filled with its token. */
static void write_pages(const json_object *rows, struct prefix_disk *disk, struct model *model)
{
    struct page_id ids[PAGE_LIMIT + 1] = {0};
    for (size_t i = 0; i < MIN(json_length(rows), PAGE_LIMIT); i++) {
        struct page_label label = {ids[number(rows, i, 0) % (i + 1)],
                                   (uint32_t)number(rows, i, 1),
                                   (uint32_t)(number(rows, i, 2) % (PAGE_TOKENS + 1)),
                                   {(sl_token)number(rows, i, 3)}};
        unsigned kind = number(rows, i, 4) % PAGE_KINDS;
        ids[i + 1] = page_label_id(&label);
        if (!page_bytes(model->kv.layout, kind))
            continue;
        sl_error error;
        struct page *page = page_create(&model->kv, kind, &error);
        REQUIRE(page);
        memset(page->data, *label.tokens, page_bytes(model->kv.layout, kind));
        REQUIRE(disk->write(disk, &label, page, i, &error));
        page_release(&model->kv, page);
    }
}

static size_t read_pages(struct prefix_tree *tree, const struct prefix_node *parent)
{
    size_t read = 0;
    for (const struct prefix_node *node = parent->first_child; node; node = node->next_sibling) {
        REQUIRE(prefix_tree_start(node) == prefix_tree_start(parent) + parent->label.count);
        for (unsigned kind = 0; kind < PAGE_KINDS; kind++) {
            sl_error error = {0};
            struct page *page = node->on_disk[kind] ? page_create(tree->kv, kind, &error) : NULL;
            if (page && explained(tree->disk->read(tree->disk, &node->label, page, &error), &error)) {
                const uint8_t *bytes = (const uint8_t *)page->data;
                REQUIRE(*bytes == (uint8_t)*node->label.tokens &&
                        same_bytes(bytes, bytes + 1, page_bytes(tree->kv->layout, kind) - 1));
                read++;
            }
            page_release(tree->kv, page);
        }
        read += read_pages(tree, node);
    }
    return read;
}

static bool try_pages(const json_object *input, const char *folder, struct model *model)
{
    sl_error error;
    struct prefix_tree *tree = allocate(1, sizeof *tree, &error);
    REQUIRE(tree);
    tree->kv = &model->kv;
    tree->disk = prefix_disk_folder_open(folder, MIB, KEY, &model->kv, &error);
    assert_ok(tree->disk, &error);
    write_pages(json_member(input, "pages"), tree->disk, model);
    damage(input, folder);
    prefix_tree_load(tree);
    size_t read = read_pages(tree, &tree->root);
    tree->disk->close(tree->disk);
    free(tree);
    return read > 0;
}

bool fuzz_cache(struct text_span text)
{
    static struct tiny_model *tiny;
    if (!tiny)
        tiny = tiny_open(fresh_folder(), TINY_RECURRENT);
    json_object *input = object_of(text);
    const char *kind = json_string(input, "kind");
    bool ok = false;
    if (kind) {
        REQUIRE(setenv("XDG_CACHE_HOME", fresh_folder(), 1) == 0);
        char *folder = string_format(&(sl_error){0}, "%ssluice/", getenv("XDG_CACHE_HOME"));
        REQUIRE(folder);
        path_make_parents(folder, 0700);
        if (text_equals(kind, "costs"))
            ok = try_costs(input, folder);
        else if (text_equals(kind, "speeds"))
            ok = try_speeds(input, folder, tiny->layout);
        else if (text_equals(kind, "pages"))
            ok = try_pages(input, folder, tiny->model);
        free(folder);
    }
    json_object_put(input);
    return ok;
}
