#include "protocol/response.h"

#include "base/arith.h"
#include "base/names.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

void api_response_finish(struct api_response *res, const sl_result *result, const struct reply_parser *parser)
{
    res->result = result;
    res->generated_bytes = parser->input.count;
    if (result->finish == SL_FINISH_MAX_TOKENS) {
        res->stop_reason = STOP_MAX_TOKENS;
    } else if (result->finish != SL_FINISH_END_OF_TEXT && result->finish != SL_FINISH_STOP_STRING) {
        res->stop_reason = STOP_CONTEXT_FULL; /* the APIs have no other word for a full budget */
    } else if (res->transcript.calls) {
        res->stop_reason = STOP_TOOL_CALLS;
    } else {
        res->stop = result->finish == SL_FINISH_STOP_STRING ? parser->stopped : NULL;
        res->stop_reason = res->stop ? STOP_SEQUENCE : STOP_END_TURN;
    }
}

size_t api_response_count_parts(const struct api_response *res, enum part_kind kind,
                                const struct reply_part *end)
{
    size_t count = 0;
    const struct reply_part *parts = res->transcript.parts.items;
    for (size_t i = 0; i < res->transcript.parts.count && &parts[i] != end; i++)
        count += parts[i].kind == kind;
    return count;
}

const char *api_response_alias(const struct api_response *res, const struct reply_part *part, const char *key)
{
    return json_string(json_member(res->request->aliases, part->name.items), key);
}

bool api_response_is_custom_call(const struct api_response *res, const struct reply_part *part)
{
    return part->kind == PART_CALL && text_equals(api_response_alias(res, part, "type"), "custom");
}

/* A model may call its one parameter something else. */
json_object *api_response_custom_input(struct api_response *res, const struct reply_part *part)
{
    json_object *arguments = call_arguments(&(struct tool_call){.arguments = part->text});
    json_object *input = json_member(arguments, CUSTOM_PARAMETER);
    if (!input && arguments && json_object_object_length(arguments) == 1)
        input = lh_entry_v(json_object_get_object(arguments)->head);
    input = json_object_is_type(input, json_type_string)
                ? json_object_get(input)
                : json_object_new_string_len(part->text.items, (int)part->text.count);
    res->out->failed |= !arguments || !input;
    json_object_put(arguments);
    return input;
}

static void add_custom_input(struct api_response *res, const struct reply_part *part,
                             const struct protocol *protocol)
{
    json_object *input = api_response_custom_input(res, part);
    const char *text = json_object_get_string(input);
    for (size_t at = 0, length = (size_t)json_object_get_string_len(input); at < length;) {
        size_t width = 0, piece = sse_text_that_fits(text + at, length - at, &width);
        protocol->add(res, part, text + at, piece);
        at += piece;
    }
    json_object_put(input);
}

void api_response_write_deltas(struct api_response *res, const struct protocol *protocol)
{
    for (; res->part < res->transcript.parts.count; res->part++) {
        const struct reply_part *part = &res->transcript.parts.items[res->part];
        if (!res->part_open && protocol->open_part)
            protocol->open_part(res, part);
        bool custom = api_response_is_custom_call(res, part);
        if (custom && part_is_whole(part))
            add_custom_input(res, part, protocol);
        else if (!custom && part->text.count > res->part_sent)
            protocol->add(res, part, part->text.items + res->part_sent, part->text.count - res->part_sent);
        res->part_open = part->state == PART_OPEN;
        res->part_sent = res->part_open ? part->text.count : 0;
        if (res->part_open)
            return;
        if (protocol->close_part)
            protocol->close_part(res, part);
    }
}

struct phrase api_response_id(const struct api_response *res, const char *prefix,
                              const struct reply_part *part)
{
    return phrase("%s%s%04zx", prefix, res->id, part ? api_response_part_index(res, part) + 1 : 0);
}

void api_response_write_x_sluice(struct api_response *res)
{
    const struct api_request *api = res->request;
    const sl_result *r = res->result;
    struct json_writer *out = res->out;
    double decoded = (double)saturating_sub(r->count, 1);
    json_print(out, ",'x_sluice':{'ttft_s':%g", r->prefill_seconds);
    json_field_number(out, "prefill_tok_s",
                      (double)(r->prompt_count - r->cached_tokens) / r->prefill_seconds);
    json_field_number(out, "decode_tok_s", decoded > 0 ? decoded / r->decode_seconds : NAN);
    json_field_count(out, "cached_tokens", r->cached_tokens);
    json_field_number(out, "tokens_per_pass", decoded / (double)r->decode_passes);
    json_field_count(out, "prefill_bytes_read", r->prefill_bytes_read);
    json_field_count(out, "decode_bytes_read", r->decode_bytes_read);
    json_field_count(out, "seed", api->params.seed);
    json_field_count(out, "accept_top_k", r->accept_top_k);
    json_field_bool(out, "lossy_drafts", r->accept_top_k > 1);
    json_field_count(out, "drafted_tokens", r->drafted);
    json_field_text(out, "logits_hash",
                    api->hashes_logits ? phrase("%016" PRIx64, res->logits_hash).text : NULL);
    json_field_text(out, "finish", finish_names[r->finish]);
    json_print(out, ",'warnings':[");
    json_raw(out, api->warnings.text.items, api->warnings.text.count);
    json_print(out, "]}");
}

/* Server-sent events */

void sse_open_event(struct json_writer *out, const char *type)
{
    json_print(out, "event: ");
    json_raw(out, type, strlen(type));
    json_print(out, "\ndata: {'type':%s", type);
}

void sse_close_event(struct json_writer *out)
{
    json_print(out, "}\n\n");
}

enum { PIECE_WIDTH = 56 * KIB, LINE_WIDTH = 62 * KIB };

static size_t escaped_width(unsigned char c)
{
    if (c == '"' || c == '\\' || c == '\n' || c == '\t')
        return 2;
    return c < ' ' ? strlen("\\u0000") : 1;
}

size_t sse_text_that_fits(const char *text, size_t length, size_t *width)
{
    size_t at = 0;
    while (at < length && (*width < PIECE_WIDTH || (text[at] & 0xc0) == 0x80))
        *width += escaped_width((unsigned char)text[at++]);
    return at;
}

/* The length up to and including the next comma that is outside strings. */
static size_t next_value(const char *json, size_t length)
{
    bool quoted = false;
    size_t at = 0;
    while (at < length && (quoted || json[at] != ',')) {
        quoted ^= json[at] == '"';
        at += json[at] == '\\' ? 2 : 1;
    }
    return MIN(at + 1, length);
}

void sse_fold_data(struct json_writer *out)
{
    size_t start = out->text.count;
    while (start && out->text.items[start - 1] != '\n')
        start--;
    if (out->text.count - start <= LINE_WIDTH)
        return;
    struct json_writer line = {0};
    json_raw(&line, out->text.items + start, out->text.count - start);
    out->text.count = start;
    out->failed |= line.failed;
    for (size_t at = 0, width = 0; at < line.text.count;) {
        size_t length = next_value(line.text.items + at, line.text.count - at);
        if (width && width + length > LINE_WIDTH) {
            json_print(out, "\ndata: ");
            width = 0;
        }
        json_raw(out, line.text.items + at, length);
        width += length;
        at += length;
    }
    free(line.text.items);
}
