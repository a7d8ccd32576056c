/* Fuzz targets, one for each kind of input that Sluice parses. Inputs are text wherever they can be, in
 * sections that a form feed divides. See docs/internals/contributing.md. */
#pragma once

#include "base/json/json.h"
#include "base/json/scan.h"

struct target {
    const char *name; /* also of its folder of seeds */
    /* Aborts if a promise is broken. Returns whether the input was taken, and not refused. */
    bool (*run)(struct text_span input);
};

/* Ends with a zeroed one. */
extern const struct target targets[];

bool fuzz_cache(struct text_span input);
bool fuzz_go_template(struct text_span input);
bool fuzz_jinja(struct text_span input);
bool fuzz_model(struct text_span input);
bool fuzz_request(struct text_span input);
bool fuzz_tokenizer(struct text_span input);
bool fuzz_reply(struct text_span input);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* Returns `ok`. A failure must come with a line of text, and may not blame the system's memory. */
bool explained(bool ok, const sl_error *error);

/* Passes the text up to the next `end`, or all of it, and returns that. */
struct text_span take_until(struct text_span *input, char end);

/* NULL unless the text is a JSON object. */
json_object *object_of(struct text_span text);

/* An empty folder in TMPDIR, which is emptied again by the next call and removed at exit. */
const char *fresh_folder(void);

/* Writes each section as a file in that folder, under the name on its first line. Returns the folder, or its
 * file "m.gguf" if there is one. The result lasts until the next call. */
const char *unpack(struct text_span input);

/* Models with no weights, whose templates differ in their habits. Call it before `unpack`. */
enum { CHAT_MODELS = 5 };
const sl_model *chat_model(size_t index);

/* Changes, drops or repeats one whole value, which bytewise changes seldom do. Returns the new size. */
size_t mutate(char *bytes, size_t size, size_t capacity, uint64_t seed);
