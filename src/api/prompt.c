#include "api/prompt.h"

#include "base/json_size.h"
#include "base/json_write.h"
#include "base/ledger.h"

#include <stdlib.h>

enum {
    PROMPT_WORK = 40,  /* for each byte of text, the most that rendering and tokenizing it hold at once */
    MARKUP_BYTES = 40, /* of text, that a template puts around a message or a call */
    /* Among the template's variables, apart from their text. */
    MESSAGE_BYTES = 1600,
    CALL_BYTES = 3000,
};

static void add_message_work(const struct message *message, struct prompt_work *work)
{
    work->variables += MESSAGE_BYTES;
    work->text += PROMPT_WORK * (MARKUP_BYTES + message->text.count + message->reasoning.count);
    for (size_t i = 0; i < message->calls.count; i++) {
        const struct call *call = &message->calls.items[i];
        work->variables += CALL_BYTES + json_tree_bytes(&call->arguments);
        work->text +=
            PROMPT_WORK * (MARKUP_BYTES + call->id.count + call->name.count + call->arguments.count);
    }
}

struct prompt_work prompt_estimate(const struct conversation *conversation, uint64_t raw_bytes)
{
    struct json_writer tools = {0};
    if (conversation->tools)
        json_write_value(&tools, conversation->tools);
    struct prompt_work work = {.text = PROMPT_WORK *
                                       (tools.text.count + conversation->opening.count + raw_bytes)};
    free(tools.text.items);
    for (size_t i = 0; i < conversation->messages.count; i++)
        add_message_work(&conversation->messages.items[i], &work);
    return work;
}

uint64_t prompt_work_bytes(const struct conversation *conversation, uint64_t raw_bytes)
{
    struct prompt_work work = prompt_estimate(conversation, raw_bytes);
    return work.variables + work.text;
}

bool prompt_refuse(uint64_t work_bytes, uint64_t budget, sl_error *error)
{
    return FAIL(error, SL_ERROR_BUDGET,
                "the prompt takes %s to tokenize, and the budget of %s has no room for that; shorten the "
                "prompt or raise the budget",
                size_text(work_bytes).text, size_text(budget).text);
}

struct message *prompt_say(struct conversation *conversation, enum role role, const char *text, size_t length,
                           sl_error *error)
{
    struct message *message = conversation_add(conversation, role, error);
    return message && string_append(&message->text, text, length, error) ? message : NULL;
}

bool prompt_render(const sl_model *model, const struct conversation *conversation, struct parser *parser,
                   struct generation *generation, sl_error *error)
{
    if (!conversation->messages.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!chat_prompt(model->chat, conversation, &generation->prompt, parser, error))
        return false;
    generation->fresh_text = !conversation->opening.count && conversation->tool_choice != TOOLS_REQUIRED;
    generation->terminator = chat_template_terminator(model->chat);
    generation->enders = parser ? parser->syntax->enders : NULL;
    generation->markup = parser ? parser->syntax->markup : NULL;
    return true;
}
