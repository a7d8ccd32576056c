/* Renders Jinja chat templates as transformers does, with Python's semantics, and tracks which bytes of the
 * result are literal (see marked.h). Templates and variables are untrusted, so steps, depth and memory are
 * bounded. Parsing is cheap and is part of every render, so nothing is shared and any thread may call. See
 * docs/reference/templates.md. */
#pragma once

#include "base/array.h"
#include "base/json/json.h"
#include "text/marked.h"

struct jinja_input {
    const char *source;
    size_t length;
    json_object *variables, *defaults; /* objects, or NULL; a variable hides a default */
    uint64_t step_limit;               /* 0 for the default, a few seconds' worth */
    uint64_t memory_limit;             /* in bytes, or 0; needing more memory is SL_ERROR_BUDGET */
};

struct jinja_output {
    struct string text;
    struct text_ranges literal;
    bool refused; /* the failure was the template's own raise_exception */
    uint64_t steps, peak_bytes;
};

/* Marks a JSON string as literal, or every string and key inside an array or object. Returns `json`. */
json_object *jinja_literal(json_object *json);

/* Marks these ascending ranges of a JSON string as literal. Returns `string`, or releases it and returns NULL
 * if memory runs out. */
json_object *jinja_literal_ranges(json_object *string, const struct text_ranges *ranges);

/* Fills in *out, which needs jinja_output_free even after a failure. */
bool jinja_render(const struct jinja_input *input, struct jinja_output *out, sl_error *error);
void jinja_output_free(struct jinja_output *output);

static inline struct marked_text jinja_marked(const struct jinja_output *output)
{
    return (struct marked_text){.bytes = output->text.items,
                                .length = output->text.count,
                                .literal = output->literal.items,
                                .literal_count = output->literal.count};
}
