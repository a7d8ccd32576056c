/* sluice models: lists the models on this machine, or the families that Sluice runs. */
#include "base/json/write.h"
#include "base/ledger.h"
#include "cli/args/command.h"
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

/* The table. Its rows are held until the widest name is known. */

struct model_row {
    bool runs;
    char *name;
    struct phrase rest;
};

struct model_table {
    struct model_row *items;
    size_t count, capacity, name_width;
    sl_error error; /* set if memory ran out */
};

static struct phrase count_format(uint64_t count)
{
    return count >= 999500000 ? phrase("%.1fB", (double)count / 1e9)
                              : phrase("%.*fM", count < 10000000 ? 1 : 0, (double)count / 1e6);
}

static void add_row(void *context, const sl_listing *listing)
{
    struct model_table *table = context;
    struct model_row row = {.runs = !listing->problem,
                            .name = string_format(&table->error, "%s", listing->name)};
    if (row.runs)
        row.rest =
            phrase(MODEL_COLUMNS, size_format(listing->bytes).text, count_format(listing->parameters).text,
                   listing->type ? listing->type : "-", listing->head ? "a drafter's head" : listing->family);
    else
        row.rest = phrase(": %s", listing->problem);
    size_t width = console_text_width(listing->name);
    if (row.runs && width <= WIDEST_NAME)
        table->name_width = MAX(table->name_width, width);
    if (!row.name || !ARRAY_PUSH(table, row, &table->error))
        free(row.name);
}

static void print_rows(const struct model_table *table, bool runs)
{
    bool first = true;
    for (size_t i = 0; i < table->count; i++) {
        const struct model_row *row = &table->items[i];
        if (row->runs != runs)
            continue;
        if (runs && first)
            printf("%-*s" MODEL_COLUMNS "\n", (int)table->name_width, "NAME", "SIZE", "WEIGHTS", "TYPE",
                   "FAMILY");
        if (!runs)
            printf("%s  ", first ? "\nThese cannot run:\n" : "");
        console_print_padded(stdout, row->name, runs ? table->name_width : 0);
        console_print_padded(stdout, row->rest.text, 0);
        putchar('\n');
        first = false;
    }
}

static bool print_table(struct console *console, sl_error *error)
{
    struct model_table table = {.name_width = strlen("NAME")};
    bool ok =
        sl_models(add_row, &table, &console->observer, error) && (!table.error.status || FAIL_MEMORY(error));
    if (ok && !table.count)
        console_notice(console,
                       "found no models; get one with 'sluice pull org/repo', or name their folders in "
                       "SLUICE_MODEL_DIRS");
    if (ok) {
        print_rows(&table, true);
        print_rows(&table, false);
    }
    for (size_t i = 0; i < table.count; i++)
        free(table.items[i].name);
    free(table.items);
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
        return arguments->json ? print_json(console, error) : print_table(console, error);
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
    .examples = {{"SLUICE_MODEL_DIRS=/data/models sluice models",
                  "List the models, those of one more folder too."},
                 {"sluice models --families", "See which families of models run."}},
    .run = list,
};
