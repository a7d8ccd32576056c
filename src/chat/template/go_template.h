/* Ollama's prompt templates, which are in the language of Go's text/template.
 *
 * One is translated to a Jinja chat template that renders the same text. So it gets the Jinja interpreter's
 * limits, and users' text in it stays text. */
#pragma once

#include "base/array.h"

/* Appends the Jinja. What has no translation is refused by name, with no remedy. */
bool go_template_translate(const char *source, size_t length, struct string *out, sl_error *error);
