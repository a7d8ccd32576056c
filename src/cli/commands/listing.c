/* sluice models */
#include "base/json/write.h"
#include "base/ledger.h"
#include "cli/args/command.h"
#include "cli/term/console.h"
#include "sluice_discovery.h"

#include <stdlib.h>
#include <string.h>

#define FAMILY_ROW "%-18s %-18s %s\n"
#define MODEL_COLUMNS "  %9s  %7s  %-8s  %s"

enum { LISTING_VERSION = 1, WIDEST_NAME = 64 };

/* Families */

static void print_family(void *context, const sl_family *family)
{
    (void)context;
    printf(FAMILY_ROW, family->name, family->architecture ? family->architecture : "-",
           family->packs ? "yes" : "no");
}

/* JSON */

static void print_item(void *json, const sl_listing *listing)
{
    json_next(json);
    json_print(json, "{'name': %s", listing->name);
    json_field_text(json, "source", listing->source);
    json_field_text(json, "path", listing->path);
    json_field_text(json, "problem", listing->problem);
    json_field_text(json, "family", listing->family);
    json_field_text(json, "type", listing->type);
    json_field_count(json, "bytes", listing->bytes);
    json_field_count(json, "parameters", listing->parameters);
    json_field_count(json, "experts", listing->experts);
    json_field_count(json, "active_experts", listing->active_experts);
    json_field_count(json, "context_window", listing->context_window);
    json_field_bool(json, "head", listing->head);
    json_print(json, "}");
}

static bool print_json(struct console *console, sl_error *error)
{
    struct json_writer json = {.stream = stdout};
    json_print(&json, "{'version': %zu, 'models': [", (size_t)LISTING_VERSION);
    if (!sl_models(print_item, &json, &console->observer, error))
        return false;
    json_print(&json, "]}\n");
    return true;
}

/* The table. Its rows wait until the longest name is known. */

struct row {
    struct row *next;
    bool runs;
    char rest[sizeof(sl_error)];
    char name[];
};

struct table {
    struct row *first, **last;
    size_t name_width;
    bool out_of_memory;
};

static struct size_text count_format(uint64_t count)
{
    struct size_text out;
    if (count >= 999500000)
        snprintf(out.text, sizeof out.text, "%.1fB", (double)count / 1e9);
    else
        snprintf(out.text, sizeof out.text, "%.*fM", count < 10000000, (double)count / 1e6);
    return out;
}

static void add_row(void *context, const sl_listing *listing)
{
    struct table *table = context;
    size_t bytes = strlen(listing->name) + 1, width = console_text_width(listing->name);
    struct row *row = calloc(1, sizeof *row + bytes);
    table->out_of_memory |= !row;
    if (!row)
        return;
    memcpy(row->name, listing->name, bytes);
    row->runs = !listing->problem;
    if (row->runs)
        snprintf(row->rest, sizeof row->rest, MODEL_COLUMNS, size_format(listing->bytes).text,
                 count_format(listing->parameters).text, listing->type ? listing->type : "-",
                 listing->head ? "a drafter's head" : listing->family);
    else
        snprintf(row->rest, sizeof row->rest, ": %s", listing->problem);
    if (row->runs && width > table->name_width && width <= WIDEST_NAME)
        table->name_width = width;
    *table->last = row;
    table->last = &row->next;
}

static void print_rows(const struct table *table, bool runs)
{
    size_t count = 0;
    for (const struct row *row = table->first; row; row = row->next) {
        if (row->runs != runs)
            continue;
        if (runs && !count)
            printf("%-*s" MODEL_COLUMNS "\n", (int)table->name_width, "NAME", "SIZE", "WEIGHTS", "TYPE",
                   "FAMILY");
        if (!runs)
            printf("%s  ", count ? "" : "\nThese cannot run:\n");
        console_print_padded(stdout, row->name, runs ? table->name_width : 0);
        console_print_padded(stdout, row->rest, 0);
        putchar('\n');
        count++;
    }
}

static bool print_table(struct console *console, sl_error *error)
{
    struct table table = {.last = &table.first, .name_width = strlen("NAME")};
    bool ok =
        sl_models(add_row, &table, &console->observer, error) && (!table.out_of_memory || FAIL_MEMORY(error));
    if (ok && !table.first)
        console_notice(console,
                       "found no models; get one with 'sluice pull org/repo', or name their folders in "
                       "SLUICE_MODEL_DIRS");
    if (ok) {
        print_rows(&table, true);
        print_rows(&table, false);
    }
    for (struct row *next; table.first; table.first = next) {
        next = table.first->next;
        free(table.first);
    }
    return ok;
}

static bool check(const struct arguments *arguments, sl_error *error)
{
    return !(arguments->families && arguments->json) ||
           FAIL_USAGE(error, "--families has no JSON form; leave out --json");
}

static bool list(const struct arguments *arguments, struct console *console, sl_error *error)
{
    if (!arguments->families)
        return (arguments->json ? print_json : print_table)(console, error);
    printf(FAMILY_ROW, "FAMILY", "GGUF", "PACK");
    sl_families(print_family, NULL);
    return true;
}

static const struct flag flags[] = {
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON, with each model's path and source."},
    {"--families", NULL, FLAG_SWITCH, ARGUMENT(families),
     .help = "List the families that Sluice runs instead."},
    {0},
};

static const struct example examples[] = {
    {"SLUICE_MODEL_DIRS=/data/models sluice models", "List the models, those of one more folder too."},
    {"sluice models --families", "See which families of models run."},
    {0},
};

const struct command models_command = {
    .name = "models",
    .summary = "List the models on this machine",
    .description =
        "Lists the models in the folders of SLUICE_MODEL_DIRS and in the Hugging Face cache, and those of "
        "LM Studio, Ollama and llama.cpp. Each name works as MODEL. With --families, prints a line for "
        "each family: its model_type in config.json, the architecture under which it loads from GGUF, "
        "if any, and whether pack converts it.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Listing", flags), &help_flags),
    .check = check,
    .examples = examples,
    .run = list,
};
