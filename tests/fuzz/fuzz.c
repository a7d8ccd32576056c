#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const struct target targets[] = {
    {"gguf", fuzz_model},  {"checkpoint", fuzz_model},        {"tokenizer", fuzz_tokenizer},
    {"jinja", fuzz_jinja}, {"request", fuzz_request},         {"reply", fuzz_reply},
    {"cache", fuzz_cache}, {"go_template", fuzz_go_template}, {0},
};

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
    abort();
}

bool explained(bool ok, const sl_error *error)
{
    if (!ok && getenv("SLUICE_FUZZ_VERBOSE"))
        fprintf(stderr, "refused: %s\n", error->message);
    REQUIRE(ok || (error->status != SL_OK && *error->message && !strchr(error->message, '\n')));
    REQUIRE(ok || !strstr(error->message, OUT_OF_MEMORY));
    return ok;
}

struct text_span take_until(struct text_span *input, char end)
{
    const char *found = memchr(input->start, end, span_length(*input));
    struct text_span taken = {input->start, found ? found : input->end};
    input->start = found ? found + 1 : input->end;
    return taken;
}

json_object *object_of(struct text_span text)
{
    return json_parse_object(text.start, span_length(text), "the input", &(sl_error){0});
}
