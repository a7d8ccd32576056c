#include "base/ledger.h"
#include "cli/args/suggestion.h"
#include "cli/chat/settings.h"
#include "cli/models.h"
#include "cli/term/console.h"
#include "cli/term/editor.h"
#include "sluice_discovery.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SPACES " \t\n"
#define HOW_TO_SHORTEN "take messages back with /undo, or start afresh with /clear"

struct chat {
    const struct arguments *arguments;
    struct console *console;
    struct editor *editor;
    struct models models;
    sl_session *session;
    struct settings settings;
    struct dialogue dialogue;
    struct input attached; /* files for the next message */
    bool over;
};

/* The conversation */

static bool leave_room(struct chat *chat, uint64_t bytes, sl_error *error)
{
    return sl_session_reserve(chat->session, dialogue_bytes(&chat->dialogue) + chat->attached.length + bytes,
                              error);
}

static void report(struct chat *chat, const sl_result *result)
{
    if (result->finish == SL_FINISH_MAX_TOKENS)
        console_notice(chat->console, "the reply was cut at --max-tokens");
    if (result->finish == SL_FINISH_CONTEXT_FULL)
        console_notice(chat->console,
                       "the reply was cut because the context window is full; " HOW_TO_SHORTEN);
    if (!chat->arguments->metrics || !result->count)
        return;
    struct styles styles = console_styles(STDERR_FILENO);
    fprintf(stderr, "%s%zu prompt tokens (%zu cached) in %.2f s, %zu generated", styles.dim,
            result->prompt_count, result->cached_tokens, result->prefill_seconds, result->count);
    if (result->count > 1)
        fprintf(stderr, " at %.2f tok/s", (double)(result->count - 1) / result->decode_seconds);
    fprintf(stderr, "%s\n", styles.plain);
}

/* Asks a question after the first `past` messages. If it fails, or is stopped before any answer, nothing
 * changes. */
static bool converse(struct chat *chat, size_t past, const char *question, sl_error *error)
{
    struct reply_view screen = {.console = chat->console};
    sl_request request = chat->settings.values.request;
    request.system = chat->dialogue.system;
    request.prompt = question;
    request.prompt_length = strlen(question);
    request.context = &screen;
    request.on_text = reply_view_text;
    sl_turn turn = {sizeof turn,
                    &request,
                    chat->dialogue.messages,
                    past,
                    chat->settings.values.reasoning_effort,
                    .on_reasoning = reply_view_reasoning};
    const sl_reply *reply =
        leave_room(chat, request.prompt_length, error) ? sl_chat(chat->session, &turn, error) : NULL;
    reply_view_end(&screen);
    if (screen.write_error.status && !console_interrupted()) {
        *error = screen.write_error;
        chat->over = true;
        return false;
    }
    if (!reply && error->status == SL_ERROR_CONTEXT && past)
        return FAIL(error, SL_ERROR_CONTEXT,
                    "with that message the conversation would not fit the context window; " HOW_TO_SHORTEN);
    if (!reply)
        return false;
    report(chat, reply->result);
    if (reply->result->finish != SL_FINISH_CANCELLED || reply->text_length)
        return dialogue_put(&chat->dialogue, past, question, reply->text, reply->reasoning, error);
    console_notice(chat->console, "stopped before any answer, so the conversation is as it was");
    return true;
}

static void detach(struct chat *chat)
{
    free(chat->attached.bytes);
    chat->attached = (struct input){0};
}

static bool say(struct chat *chat, const char *message, sl_error *error)
{
    bool ok = input_append(&chat->attached, "", message, error) &&
              converse(chat, chat->dialogue.count, chat->attached.bytes, error);
    detach(chat);
    return ok;
}

/* Actions */

static bool has_exchange(const struct chat *chat, sl_error *error)
{
    return chat->dialogue.count ||
           FAIL(error, SL_ERROR_ARGUMENT, "the conversation is empty; write a message first");
}

static bool clear(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand, (void)error;
    dialogue_cut(&chat->dialogue, 0);
    detach(chat);
    console_notice(chat->console, "the conversation starts afresh");
    return true;
}

static bool undo(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand;
    if (!has_exchange(chat, error))
        return false;
    dialogue_cut(&chat->dialogue, chat->dialogue.count - 2);
    console_notice(chat->console, "the last message and its reply are taken back");
    return true;
}

static bool retry(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand;
    sl_request sampling = chat->settings.values.request;
    if (!has_exchange(chat, error) || !sl_model_sampling(chat->models.model, &sampling, error))
        return false;
    if (sampling.temperature == 0)
        console_notice(chat->console, "at temperature 0 the seed changes nothing; try /set temperature 0.8");
    chat->settings.values.request.seed++;
    size_t past = chat->dialogue.count - 2;
    return converse(chat, past, chat->dialogue.messages[past].text, error);
}

static bool set(struct chat *chat, const char *words, sl_error *error)
{
    if (!*words)
        return settings_print(&chat->settings, &chat->dialogue, chat->models.model, stderr, error);
    if (!settings_set(&chat->settings, &chat->dialogue, words, error))
        return false;
    console_notice(chat->console, "that holds from the next reply on; /set shows all the settings");
    return true;
}

static bool set_system(struct chat *chat, const char *text, sl_error *error)
{
    if (!dialogue_set_system(&chat->dialogue, *text ? text : NULL, error))
        return false;
    console_notice(chat->console, "the system message is %s", *text ? "set" : "removed");
    return true;
}

static bool set_thinking(struct chat *chat, const char *word, sl_error *error)
{
    if (!settings_think(&chat->settings, word, error))
        return false;
    console_notice(chat->console, "reasoning is %s, if the model's template has that choice", word);
    return true;
}

struct typed_path {
    char text[PATH_MAX];
};

/* As it is typed, or as a terminal quotes a file that is dropped on it. */
static struct typed_path path_from(const char *words)
{
    struct typed_path path;
    int length = (int)strlen(words);
    bool quoted = length > 1 && strchr("'\"", *words) && words[length - 1] == *words;
    const char *start = words + quoted, *home = strncmp(start, "~/", 2) == 0 ? getenv("HOME") : NULL;
    snprintf(path.text, sizeof path.text, "%s%.*s", home ? home : "", length - 2 * quoted - (home != NULL),
             start + (home != NULL));
    return path;
}

static bool make_room_for(struct chat *chat, const char *action, const char *path, sl_error *error)
{
    struct stat status;
    if (input_is_standard(path) || !*path)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s needs a file; write %s PATH", action, action);
    return leave_room(chat, stat(path, &status) == 0 ? READING_COPIES * (uint64_t)status.st_size : 0, error);
}

static bool attach(struct chat *chat, const char *words, sl_error *error)
{
    struct typed_path path = path_from(words);
    struct input text = {0};
    bool ok = make_room_for(chat, "/file", path.text, error) &&
              input_read_text(path.text, chat->arguments->encoding, &text, error) &&
              input_append(&chat->attached, text.bytes, input_gap_after(text.bytes), error);
    free(text.bytes);
    if (ok)
        console_notice(chat->console, "%s goes before your next message", path.text);
    return ok;
}

static bool save(struct chat *chat, const char *words, sl_error *error)
{
    struct typed_path path = path_from(words);
    if (!*path.text)
        return FAIL(error, SL_ERROR_ARGUMENT, "/save needs a file; write /save PATH");
    if (access(path.text, F_OK) == 0)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is there already; choose another name", path.text);
    if (!dialogue_save(&chat->dialogue, path.text, error))
        return false;
    console_notice(chat->console, "the conversation is in %s", path.text);
    return true;
}

static bool load(struct chat *chat, const char *words, sl_error *error)
{
    struct typed_path path = path_from(words);
    if (!make_room_for(chat, "/load", path.text, error) || !dialogue_load(&chat->dialogue, path.text, error))
        return false;
    console_notice(chat->console, "the conversation is now the %zu messages of %s, with %s system message",
                   chat->dialogue.count, path.text, chat->dialogue.system ? "its" : "no");
    return true;
}

static bool leave(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand, (void)error;
    chat->over = true;
    return true;
}

static bool list_actions(struct chat *chat, const char *operand, sl_error *error);

static const struct action {
    const char *name, *placeholder, *help; /* one with no help is not listed */
    bool (*run)(struct chat *chat, const char *operand, sl_error *error);
} actions[] = {
    {"/file", "PATH", "Put a text file before the next message.", attach},
    {"/retry", NULL, "Answer the last message again, with the next seed.", retry},
    {"/undo", NULL, "Take back the last message and its reply.", undo},
    {"/clear", NULL, "Start afresh.", clear},
    {"/set", "[NAME VALUE]", "Change a setting, such as temperature, or show them all.", set},
    {"/system", "[TEXT]", "Set the system message, or remove it.", set_system},
    {"/think", "on|off", "Let the model reason, or ask it not to.", set_thinking},
    {"/save", "PATH", "Write the conversation as Markdown.", save},
    {"/load", "PATH", "Go on with a saved conversation, in place of this one.", load},
    {"/help", NULL, "Show this list.", list_actions},
    {"/exit", NULL, "Leave, as Ctrl-D does.", leave},
    {"/quit", .run = leave},
    {"/bye", .run = leave},
    {0},
};

static bool list_actions(struct chat *chat, const char *operand, sl_error *error)
{
    (void)chat, (void)operand, (void)error;
    for (const struct action *action = actions; action->help; action++)
        fprintf(stderr, "  %-7s %-12s %s\n", action->name, action->placeholder ? action->placeholder : "",
                action->help);
    fputs("Ctrl-C stops a reply. A line that ends with \\ goes on in the next.\n"
          "Up and Ctrl-R find earlier messages. Start with a space to send a word like /this.\n",
          stderr);
    return true;
}

/* A message may well start with a path or a comment, which are more than a slash and letters. */
static size_t action_length(const char *line)
{
    size_t length = *line == '/' ? 1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz") : 0;
    return length > 1 && length == strcspn(line, SPACES) ? length : 0;
}

static bool act(struct chat *chat, struct input *line, size_t length, sl_error *error)
{
    while (strchr(SPACES, line->bytes[line->length - 1]))
        line->bytes[--line->length] = '\0';
    const char *name = line->bytes, *operand = name + length + strspn(name + length, SPACES);
    struct suggestion suggestion = {name, .length = length};
    for (const struct action *action = actions; action->name; action++) {
        if (strlen(action->name) != length || strncmp(action->name, name, length) != 0)
            suggestion_consider(&suggestion, action->name);
        else if (*operand && !action->placeholder)
            return FAIL(error, SL_ERROR_ARGUMENT, "%s takes nothing after it; give it alone", action->name);
        else
            return action->run(chat, operand, error);
    }
    return FAIL(error, SL_ERROR_ARGUMENT, "there is no %.*s; %ssee /help", (int)length, name,
                suggestion_text(&suggestion).text);
}

/* The loop */

static bool take_turn(struct chat *chat, sl_error *error)
{
    struct input line;
    bool ok = editor_read(chat->editor, &line, error);
    chat->over = ok && !line.bytes;
    if (ok && line.bytes && line.bytes[strspn(line.bytes, SPACES)]) {
        size_t length = action_length(line.bytes);
        ok = length ? act(chat, &line, length, error) : say(chat, line.bytes, error);
        if (ok && !chat->over && editor_is_interactive(chat->editor))
            fputc('\n', stderr);
    }
    free(line.bytes);
    return ok;
}

static void greet(const struct chat *chat)
{
    struct styles styles = console_styles(STDERR_FILENO);
    fputs(styles.dim, stderr);
    console_print_padded(stderr, chat->arguments->model, 0);
    fprintf(stderr,
            ", in a budget of %s.\nCtrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.%s\n",
            size_format(sl_session_budget(chat->session)).text, styles.plain);
}

/* A script must not go on as if a message had been answered. A person can try again. */
static bool talk(struct chat *chat, sl_error *error)
{
    bool interactive = editor_is_interactive(chat->editor);
    if (interactive)
        greet(chat);
    while (!chat->over && !console_interrupted()) {
        if (interactive)
            console_clear_interrupt();
        bool ok = take_turn(chat, error);
        if (interactive)
            console_clear_interrupt();
        if (!ok && (chat->over || !interactive))
            return false;
        if (!ok && error->status != SL_ERROR_CANCELLED)
            console_notice(chat->console, "%s", error->message);
    }
    return true;
}

/* Nobody should type a message only to learn that there is no template. The library's remedy for that is a
 * flag that chat lacks. Any other trouble may depend on the conversation, and waits for it. */
static bool check_template(const sl_model *model, sl_error *error)
{
    sl_error trouble = {0};
    sl_free(sl_model_render(model, "{}", &(size_t){0}, &trouble));
    return !strstr(trouble.message, "no chat template") ||
           FAIL(error, trouble.status,
                "the model has no chat template; choose a chat model, or use 'sluice generate --raw'");
}

static bool run(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct chat chat = {.arguments = arguments, .console = console, .settings.values = *arguments};
    if (dialogue_set_system(&chat.dialogue, arguments->request.system, error) &&
        models_open(&chat.models, arguments, console, error) && check_template(chat.models.model, error))
        chat.session = sl_session_open(chat.models.model, &chat.models.options, NULL, error);
    console_clear_bar(console);
    if (chat.session)
        chat.editor = editor_open(arguments, console, error);
    bool ok = chat.editor && talk(&chat, error);
    editor_close(chat.editor);
    sl_session_close(chat.session);
    models_close(&chat.models);
    detach(&chat);
    dialogue_free(&chat.dialogue);
    settings_free(&chat.settings);
    return ok;
}

static const struct flag flags[] = {
    {"--metrics", NULL, FLAG_SWITCH, ARGUMENT(metrics), .help = "Show tokens and speed after each reply."},
    {"--no-history", NULL, FLAG_SWITCH, ARGUMENT(no_history),
     .help = "Neither read nor write the file of typed lines."},
    {0},
};

static const struct example examples[] = {
    {"sluice chat HuggingFaceTB/SmolLM2-135M-Instruct", "Download a small model and talk to it."},
    {"sluice chat model.gguf --budget 6G --no-thinking --system \"Be brief.\"",
     "Get short answers from a large model, in 6 GiB."},
    {0},
};

const struct command chat_command = {
    .name = "chat",
    .operand = "MODEL",
    .summary = "Talk to a model in the terminal",
    .description =
        "Holds a conversation, with line editing and history. Each turn computes only what is new. Ctrl-C "
        "stops a reply and keeps the conversation, Ctrl-D leaves, and /help lists the rest.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Chat", flags), &input_flags, &conversation_flags, &sampling_flags,
                          &engine_flags, &speculation_flags, &common_flags),
    .examples = examples,
    .check = text_check,
    .run = run,
};
