/* Arguments that stand between tags as bare text, so that only the tool's schema tells 30 from "30". Nothing
 * in them is escaped: a value may quote tags, and a model may drop one. */
#pragma once

#include "chat/reply/partial_json.h"
#include "chat/tool_format.h"

/* Reads the rest of a tag that names something: =NAME> or name="NAME">, or just the NAME> of those. */
struct text_span scan_tag_name(struct scanner *s);

/* Reads all of a call's arguments, after its name. */
void scan_xml_args(struct scanner *s, const struct tool_format *format, const struct tags *tags);
