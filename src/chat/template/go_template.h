/* Translates Ollama's prompt templates, which use Go's text/template, to Jinja that renders the same text. So
 * they get the Jinja interpreter's limits, and users' text in them stays literal. */
#pragma once

#include "base/array.h"

/* Appends the Jinja to `out`. An error names what cannot be translated, and the caller adds the remedy. */
bool go_template_translate(const char *source, size_t length, struct string *out, sl_error *error);
