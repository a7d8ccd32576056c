/* Runs Jinja chat templates as transformers does, with Python's semantics, and remembers which bytes of the
 * result are literal. Templates and variables are untrusted, so steps, depth and memory are bounded. Parsing
 * is cheap and is part of every render: nothing is shared, and any thread may call. See docs/templates.md. */
#pragma once

#include "base/array.h"
#include "base/json/json.h"
#include "text/marked.h"

struct jinja_job {
    const char *source;
    size_t length;
    json_object *variables, *defaults; /* objects, or NULL; a variable hides a default */
    uint64_t step_limit;               /* 0: a few seconds' worth */
    uint64_t room;                     /* if not 0, needing more bytes than this is SL_ERROR_BUDGET */
};

struct jinja_output {
    struct string text;
    struct text_ranges literal;
    bool refused; /* the failure was the template's own raise_exception */
    uint64_t steps, peak_bytes;
};

/* Declares a JSON string literal, or every string and key inside an array or object. Returns `json`. */
json_object *jinja_literal(json_object *json);

/* Declares these ascending ranges of a JSON string literal. Returns `string`, or releases it and returns NULL
 * when memory runs out. */
json_object *jinja_literal_ranges(json_object *string, const struct text_ranges *ranges);

/* Fills in *out, which needs jinja_output_free even after a failure. */
bool jinja_render(const struct jinja_job *job, struct jinja_output *out, sl_error *error);
void jinja_output_free(struct jinja_output *output);

static inline struct marked_text jinja_marked(const struct jinja_output *output)
{
    return (struct marked_text){output->text.items, output->text.count, output->literal.items,
                                output->literal.count};
}
