/* Runs one turn of chat with no model: chat_turn MODEL < REQUEST.
 *
 * The request is one for Chat Completions, with the model's text as "reply", and "cut" if a limit ended that.
 * It prints the prompt and the reply's parts. It fails unless the parts are the same wherever the reply is
 * split. With a "step", it tries only pieces of that many bytes. */
#include "api/model.h"
#include "base/arith.h"
#include "protocol/response.h"

#include <stdio.h>
#include <stdlib.h>

static sl_error error;

static void check(bool ok)
{
    if (ok)
        return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

/* The first piece is `first` bytes long, and the others `step`. */
static struct string parse(const struct reply_parser *start, json_object *request, size_t first, size_t step)
{
    struct reply_parser parser = *start;
    parser.input = (struct string){0};
    check(string_append(&parser.input, start->input.items, start->input.count, &error));
    const char *reply = json_string(request, "reply");
    for (size_t at = 0, size = first, length = strlen(reply); at < length; at += size, size = step)
        check(parser_add(&parser, reply + at, MIN(size, length - at), &error));
    check(parser_finish(&parser, json_member(request, "cut") != NULL, &error));

    static const char *const kinds[] = {"reasoning", "text", "call"}, *const states[] = {"open", "done",
                                                                                         "cut"};
    struct json_writer out = {0};
    json_print(&out, "[");
    for (size_t i = 0; i < parser.parts.count; i++) {
        const struct reply_part *part = &parser.parts.items[i];
        json_next(&out);
        json_print(&out, "[%s,%s,%.*s,%.*s]", kinds[part->kind], states[part->state], JSON_TEXT(part->name),
                   JSON_TEXT(part->text));
    }
    json_print(&out, "]");
    parser_free(&parser);
    return out.text;
}

static void print_parts(const struct reply_parser *parser, json_object *request)
{
    size_t length = strlen(json_string(request, "reply"));
    struct string whole = parse(parser, request, length, length);
    size_t step = (size_t)json_object_get_int(json_member(request, "step"));
    for (size_t split = 0; split < (step ? 1 : length); split++) {
        struct string pieces =
            split ? parse(parser, request, split, length) : parse(parser, request, 1, MAX(step, 1));
        check(text_equals(pieces.items, whole.items) ||
              FAIL(&error, SL_ERROR_FORMAT, "split at %zu: %s, not %s", split, pieces.items, whole.items));
        free(pieces.items);
    }
    printf(",\"parts\":%s", whole.items);
    free(whole.items);
}

static void print_prompt(const sl_model *model, const struct tokens *prompt)
{
    struct json_writer out = {0};
    json_print(&out, "{'prompt':'");
    for (size_t i = 0, length = 0; i < prompt->count; i++) {
        const char *piece = tokenizer_piece(model->tokenizer, prompt->items[i], &length);
        json_escape(&out, piece, length);
    }
    printf("%s\"", out.text.items);
    free(out.text.items);
}

int main(int count, char **arguments)
{
    sl_model *model = count == 2 ? sl_model_open(arguments[1], NULL, &error) : NULL;
    struct api_request req = {{.error = &error}, .body = json_object_from_fd(0)};
    struct tokens prompt = {0};
    struct reply_parser parser = {0};
    check(model != NULL);
    openai_chat_protocol.read(&req);
    check(!req.fields.failed && chat_prompt(model->chat, &req.conversation, &prompt, &parser, &error));
    print_prompt(model, &prompt);
    if (json_string(req.body, "reply"))
        print_parts(&parser, req.body);
    printf(",\"format\":\"%s\"}\n", parser.format->name);
    parser_free(&parser);
    free(prompt.items);
    api_request_free(&req);
    json_object_put(req.body);
    sl_model_close(model);
    return 0;
}
