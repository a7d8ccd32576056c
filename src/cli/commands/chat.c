/* sluice chat: a conversation in one session, with slash commands. */
#include "base/file.h"
#include "base/ledger.h"
#include "cli/models.h"
#include "cli/output.h"
#include "cli/term/editor.h"
#include "sluice_chat.h"
#include "sluice_discovery.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HOW_TO_SHORTEN "take messages back with /undo, or start afresh with /clear"

/* It owns its strings. */
struct dialogue {
    char *system;      /* or NULL */
    sl_message *items; /* the user's and the model's in turn */
    size_t count, capacity;
};

struct chat {
    struct console *console;
    struct editor editor;
    struct models models;
    sl_session *session;
    struct arguments settings; /* a copy of the command line's, which /set changes */
    char *stop;                /* the stop string from /set */
    struct dialogue dialogue;
    struct string attached; /* files for the next message */
    bool finished;
};

/* Messages */

/* Keeps the first `count` messages. */
static void dialogue_truncate(struct dialogue *dialogue, size_t count)
{
    while (dialogue->count > count) {
        const sl_message *message = &dialogue->items[--dialogue->count];
        free((char *)message->text);
        free((char *)message->reasoning);
    }
}

static void dialogue_free(struct dialogue *dialogue)
{
    dialogue_truncate(dialogue, 0);
    free(dialogue->items);
    free(dialogue->system);
}

/* Replaces an owned string with a copy of `text`, which may be NULL. */
static bool replace_text(char **owned, const char *text, sl_error *error)
{
    char *copy = text ? strdup(text) : NULL;
    if (text && !copy)
        return FAIL_MEMORY(error);
    free(*owned);
    *owned = copy;
    return true;
}

/* Replaces the messages from `at` on with a question and its reply. */
static bool dialogue_put(struct dialogue *dialogue, size_t at, const char *question, const char *answer,
                         const char *reasoning, sl_error *error)
{
    sl_message asked = {sizeof asked, SL_ROLE_USER, .text = strdup(question)};
    sl_message answered = {sizeof answered, SL_ROLE_ASSISTANT, .text = strdup(answer),
                           .reasoning = strdup(reasoning)};
    if (!ARRAY_RESERVE(dialogue, 2, error) || !asked.text || !answered.text || !answered.reasoning) {
        free((char *)asked.text);
        free((char *)answered.text);
        free((char *)answered.reasoning);
        return FAIL_MEMORY(error);
    }
    dialogue_truncate(dialogue, at);
    dialogue->items[dialogue->count++] = asked;
    dialogue->items[dialogue->count++] = answered;
    return true;
}

/* The Markdown file of /save and /load, which leaves out the reasoning. Each message is a heading, a blank
 * line, its text and another blank line. A line of text that looks like a heading, after any number of
 * backslashes, is escaped with one more backslash. */

static const char *const headings[] = {
    [SL_ROLE_SYSTEM] = "## System", [SL_ROLE_USER] = "## User", [SL_ROLE_ASSISTANT] = "## Assistant"};

static size_t line_length(const char *line)
{
    size_t length = strcspn(line, "\n");
    return line[length] ? length + 1 : length;
}

static bool is_heading(const char *line, sl_role role)
{
    size_t length = strlen(headings[role]);
    return strncmp(line, headings[role], length) == 0 && strchr("\r\n", line[length]);
}

static bool resembles_heading(const char *line)
{
    line += strspn(line, "\\");
    return is_heading(line, SL_ROLE_SYSTEM) || is_heading(line, SL_ROLE_USER) ||
           is_heading(line, SL_ROLE_ASSISTANT);
}

static void print_message(FILE *stream, sl_role role, const char *text)
{
    fprintf(stream, "%s\n\n", headings[role]);
    for (const char *line = text; *line; line += line_length(line))
        fprintf(stream, "%s%.*s", resembles_heading(line) ? "\\" : "", (int)line_length(line), line);
    fputs("\n\n", stream);
}

static bool dialogue_save(const struct dialogue *dialogue, const char *path, sl_error *error)
{
    struct output file;
    bool ok = output_open(&file, path, error);
    if (ok && dialogue->system)
        print_message(file.stream, SL_ROLE_SYSTEM, dialogue->system);
    for (size_t i = 0; ok && i < dialogue->count; i++)
        print_message(file.stream, dialogue->items[i].role, dialogue->items[i].text);
    ok = ok && output_commit(&file, error);
    output_close(&file);
    return ok;
}

/* Consumes the message that *rest starts with, up to the heading that must follow it, and unescapes it in
 * place. Returns NULL if the message has another role. */
static const char *take_message(char **rest, sl_role role)
{
    if (!is_heading(*rest, role))
        return NULL;
    sl_role next = role == SL_ROLE_USER ? SL_ROLE_ASSISTANT : SL_ROLE_USER;
    char *text = *rest, *end = text, *line = text + line_length(text);
    if (*line == '\n')
        line++;
    for (bool after_blank = false; *line && !(after_blank && is_heading(line, next));) {
        if (*line == '\\' && resembles_heading(line))
            line++;
        size_t length = line_length(line);
        after_blank = *line == '\n';
        memmove(end, line, length);
        end += length;
        line += length;
    }
    for (int i = 0; i < 2 && end > text && end[-1] == '\n'; i++)
        end--;
    *end = '\0';
    *rest = line;
    return text;
}

static bool dialogue_parse(char *rest, const char *path, struct dialogue *out, sl_error *error)
{
    if (!replace_text(&out->system, take_message(&rest, SL_ROLE_SYSTEM), error))
        return false;
    while (*rest) {
        const char *question = take_message(&rest, SL_ROLE_USER);
        if (!question)
            return FAIL(error, SL_ERROR_FORMAT, "%s is not a conversation that /save wrote; use /file for it",
                        path);
        const char *answer = take_message(&rest, SL_ROLE_ASSISTANT);
        if (!answer)
            return FAIL(error, SL_ERROR_FORMAT,
                        "%s ends with a message that has no reply; take that out, and type it", path);
        if (!dialogue_put(out, out->count, question, answer, "", error))
            return false;
    }
    return out->count || out->system || FAIL(error, SL_ERROR_FORMAT, "%s is empty; name another", path);
}

/* A failure leaves the dialogue as it was. */
static bool dialogue_load(struct dialogue *dialogue, const char *path, sl_error *error)
{
    struct string file;
    struct dialogue loaded = {0};
    bool ok = input_read_text(path, NULL, &file, error) && dialogue_parse(file.items, path, &loaded, error);
    free(file.items);
    dialogue_free(ok ? dialogue : &loaded);
    if (ok)
        *dialogue = loaded;
    return ok;
}

/* Turns */

/* Charges the session for the conversation, the attached files and `bytes` more. */
static bool reserve_memory(struct chat *chat, uint64_t bytes, sl_error *error)
{
    const struct dialogue *dialogue = &chat->dialogue;
    bytes += chat->attached.count + (dialogue->system ? strlen(dialogue->system) : 0);
    for (size_t i = 0; i < dialogue->count; i++) {
        const sl_message *message = &dialogue->items[i];
        bytes += strlen(message->text) + (message->reasoning ? strlen(message->reasoning) : 0);
    }
    return sl_session_reserve(chat->session, bytes, error);
}

static void report(struct chat *chat, const sl_result *result)
{
    if (result->finish == SL_FINISH_MAX_TOKENS)
        console_notice(chat->console, "the reply was cut at --max-tokens");
    if (result->finish == SL_FINISH_CONTEXT_FULL)
        console_notice(chat->console,
                       "the reply was cut because the context window is full; " HOW_TO_SHORTEN);
    if (!chat->settings.metrics || !result->count)
        return;
    struct styles styles = console_styles(STDERR_FILENO);
    fprintf(stderr, "%s%zu prompt tokens (%zu cached) in %.2f s, %zu generated", styles.dim,
            result->prompt_count, result->cached_tokens, result->prefill_seconds, result->count);
    if (result->count > 1)
        fprintf(stderr, " at %.2f tok/s", (double)(result->count - 1) / result->decode_seconds);
    fprintf(stderr, "%s\n", styles.plain);
}

/* Asks a question after the first `kept` messages. If it fails, or is stopped before any answer, the
 * conversation stays as it was. */
static bool run_turn(struct chat *chat, size_t kept, const char *question, sl_error *error)
{
    struct reply_view view = {.console = chat->console};
    sl_request request = chat->settings.request;
    request.system = chat->dialogue.system;
    request.prompt = question;
    request.prompt_length = strlen(question);
    request.context = &view;
    request.on_text = reply_view_text;
    sl_turn turn = {sizeof turn,
                    &request,
                    .history = chat->dialogue.items,
                    .history_count = kept,
                    .reasoning_effort = chat->settings.reasoning_effort,
                    .on_reasoning = reply_view_reasoning};
    const sl_reply *reply =
        reserve_memory(chat, request.prompt_length, error) ? sl_chat(chat->session, &turn, error) : NULL;
    reply_view_end(&view);
    if (view.write_error.status && !console_interrupted()) {
        *error = view.write_error;
        chat->finished = true;
        return false;
    }
    if (!reply && error->status == SL_ERROR_CONTEXT && kept)
        return FAIL(error, SL_ERROR_CONTEXT,
                    "with that message the conversation would not fit the context window; " HOW_TO_SHORTEN);
    if (!reply)
        return false;
    report(chat, reply->result);
    if (reply->result->finish != SL_FINISH_CANCELLED || reply->text_length)
        return dialogue_put(&chat->dialogue, kept, question, reply->text, reply->reasoning, error);
    console_notice(chat->console, "stopped before any answer, so the conversation is as it was");
    return true;
}

static void clear_attached(struct chat *chat)
{
    free(chat->attached.items);
    chat->attached = (struct string){0};
}

static bool send_message(struct chat *chat, const char *message, sl_error *error)
{
    bool ok = string_append_text(&chat->attached, message, error) &&
              run_turn(chat, chat->dialogue.count, chat->attached.items, error);
    clear_attached(chat);
    return ok;
}

/* Settings. They have the names and the values of the flags. */

static bool settings_think(struct chat *chat, const char *word, sl_error *error)
{
    struct arguments *values = &chat->settings;
    if (!text_equals(word, "on") && !text_equals(word, "off"))
        return FAIL_USAGE(error, "thinking cannot be '%s'; give on or off", word);
    values->request.no_thinking = text_equals(word, "off");
    if (text_equals(word, "on") && text_equals(values->reasoning_effort, "none"))
        values->reasoning_effort = NULL;
    return true;
}

/* Replaces all the stop strings with one, or for NULL with none. */
static bool set_stop(struct chat *chat, const char *text, sl_error *error)
{
    if (!replace_text(&chat->stop, text, error))
        return false;
    chat->settings.request.stop = (const char *const *)&chat->stop;
    chat->settings.request.stop_count = text ? 1 : 0;
    return true;
}

static const struct flag *find_flag(const char *name, struct suggestion *suggestion)
{
    const struct flag_group *const groups[] = {&sampling_flags, &conversation_flags};
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        for (const struct flag *flag = groups[i]->flags; flag->name; flag++) {
            if (flag->kind == FLAG_SWITCH)
                continue;
            if (text_equals(flag->name + strlen("--"), name))
                return flag;
            suggestion_consider(suggestion, flag->name + strlen("--"));
        }
    return NULL;
}

static bool set_flag(struct chat *chat, const char *name, const char *value, sl_error *error)
{
    struct suggestion suggestion = {.word = name, .length = strlen(name)};
    suggestion_consider(&suggestion, "thinking");
    const struct flag *found = find_flag(name, &suggestion);
    if (!found)
        return FAIL_USAGE(error, "there is no setting '%s'; %ssee /set", name,
                          suggestion_text(&suggestion).text);
    if (!*value)
        return FAIL_USAGE(error, "%s needs a value; write /set %s %s, or /set %s default", name, name,
                          found->placeholder, name);
    value = text_equals(value, "default") ? NULL : value;
    if (text_equals(name, "stop"))
        return set_stop(chat, value, error);
    struct flag flag = *found;
    flag.name = name;
    /* arguments_set may store a value before it refuses it, so it works on a copy. */
    struct arguments changed = chat->settings;
    if (!arguments_set(&changed, &flag, value, error))
        return false;
    chat->settings = changed;
    return true;
}

/* `words` are a name and a value, which may be "default". */
static bool settings_set(struct chat *chat, const char *words, sl_error *error)
{
    size_t length = strcspn(words, WHITESPACE);
    const char *value = words + length + strspn(words + length, WHITESPACE);
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)length, words);
    /* Ollama and the APIs write top_k. */
    for (char *c = strchr(name, '_'); c; c = strchr(c, '_'))
        *c = '-';
    if (text_equals(name, "system"))
        return replace_text(&chat->dialogue.system, *value && !text_equals(value, "default") ? value : NULL,
                            error);
    return text_equals(name, "thinking") ? settings_think(chat, value, error)
                                         : set_flag(chat, name, value, error);
}

static void print_setting(const char *name, const char *text)
{
    fprintf(stderr, "  %-19s ", name);
    console_write(stderr, text, strlen(text));
    fputc('\n', stderr);
}

static bool settings_print(const struct chat *chat, sl_error *error)
{
    sl_request request = chat->settings.request;
    const char *effort = chat->settings.reasoning_effort;
    if (!sl_model_sampling(chat->models.model, &request, error))
        return false;
    fprintf(stderr,
            "  temperature         %g\n"
            "  top-k               %" PRId32 "\n"
            "  top-p               %g\n"
            "  min-p               %g\n"
            "  repetition-penalty  %g\n"
            "  presence-penalty    %g\n"
            "  frequency-penalty   %g\n"
            "  seed                %" PRIu64 "\n",
            request.temperature, request.top_k, request.top_p, request.min_p, request.repetition_penalty,
            request.presence_penalty, request.frequency_penalty, request.seed);
    print_setting("max-tokens",
                  request.max_tokens ? phrase("%" PRIu32, request.max_tokens).text : "(no limit)");
    print_setting("stop", request.stop_count ? request.stop[0] : "(none)");
    for (size_t i = 1; i < request.stop_count; i++)
        print_setting("stop", request.stop[i]);
    print_setting("thinking", request.no_thinking || text_equals(effort, "none") ? "off" : "on");
    print_setting("reasoning-effort", effort ? effort : "(the template's)");
    print_setting("system", chat->dialogue.system ? chat->dialogue.system : "(none)");
    return true;
}

/* Slash commands */

static bool has_exchange(const struct chat *chat, sl_error *error)
{
    return chat->dialogue.count || FAIL_USAGE(error, "the conversation is empty; write a message first");
}

static bool clear(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand, (void)error;
    dialogue_truncate(&chat->dialogue, 0);
    clear_attached(chat);
    console_notice(chat->console, "the conversation starts afresh");
    return true;
}

static bool undo(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand;
    if (!has_exchange(chat, error))
        return false;
    dialogue_truncate(&chat->dialogue, chat->dialogue.count - 2);
    console_notice(chat->console, "the last message and its reply are taken back");
    return true;
}

static bool retry(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand;
    sl_request sampling = chat->settings.request;
    if (!has_exchange(chat, error) || !sl_model_sampling(chat->models.model, &sampling, error))
        return false;
    if (sampling.temperature == 0)
        console_notice(chat->console, "at temperature 0 the seed changes nothing; try /set temperature 0.8");
    chat->settings.request.seed++;
    size_t kept = chat->dialogue.count - 2;
    return run_turn(chat, kept, chat->dialogue.items[kept].text, error);
}

static bool set(struct chat *chat, const char *words, sl_error *error)
{
    if (!*words)
        return settings_print(chat, error);
    if (!settings_set(chat, words, error))
        return false;
    console_notice(chat->console, "that holds from the next reply on; /set shows all the settings");
    return true;
}

static bool set_system(struct chat *chat, const char *text, sl_error *error)
{
    if (!replace_text(&chat->dialogue.system, *text ? text : NULL, error))
        return false;
    console_notice(chat->console, "the system message is %s", *text ? "set" : "removed");
    return true;
}

static bool set_thinking(struct chat *chat, const char *word, sl_error *error)
{
    if (!settings_think(chat, word, error))
        return false;
    console_notice(chat->console, "reasoning is %s, if the model's template has that choice", word);
    return true;
}

/* Expands ~/, and removes the quotes that a terminal puts around a file that is dropped on it. */
static struct path_text path_from(const char *words)
{
    int length = (int)strlen(words);
    if (length > 1 && strchr("'\"", *words) && words[length - 1] == *words) {
        words++;
        length -= 2;
    }
    const char *home = text_starts_with(words, "~/") ? getenv("HOME") : NULL;
    return home ? path_format("%s%.*s", home, length - 1, words + 1) : path_format("%.*s", length, words);
}

static bool reserve_for_file(struct chat *chat, const char *command, const char *path, sl_error *error)
{
    struct stat status;
    if (input_is_stdin(path) || !*path)
        return FAIL_USAGE(error, "%s needs a file; write %s PATH", command, command);
    return reserve_memory(chat, stat(path, &status) == 0 ? READING_COPIES * (uint64_t)status.st_size : 0,
                          error);
}

static bool attach(struct chat *chat, const char *words, sl_error *error)
{
    struct path_text path = path_from(words);
    struct string text = {0};
    bool ok = reserve_for_file(chat, "/file", path.text, error) &&
              input_read_text(path.text, chat->settings.encoding, &text, error) &&
              string_append_text(&chat->attached, text.items, error) &&
              string_append_text(&chat->attached, input_separator(text.items), error);
    free(text.items);
    if (ok)
        console_notice(chat->console, "%s goes before your next message", path.text);
    return ok;
}

static bool save(struct chat *chat, const char *words, sl_error *error)
{
    struct path_text path = path_from(words);
    if (!*path.text)
        return FAIL_USAGE(error, "/save needs a file; write /save PATH");
    if (file_exists(path.text))
        return FAIL_USAGE(error, "%s is there already; choose another name", path.text);
    if (!dialogue_save(&chat->dialogue, path.text, error))
        return false;
    console_notice(chat->console, "the conversation is in %s", path.text);
    return true;
}

static bool load(struct chat *chat, const char *words, sl_error *error)
{
    struct path_text path = path_from(words);
    if (!reserve_for_file(chat, "/load", path.text, error) ||
        !dialogue_load(&chat->dialogue, path.text, error))
        return false;
    console_notice(chat->console, "the conversation is now the %zu messages of %s, with %s system message",
                   chat->dialogue.count, path.text, chat->dialogue.system ? "its" : "no");
    return true;
}

static bool leave(struct chat *chat, const char *operand, sl_error *error)
{
    (void)operand, (void)error;
    chat->finished = true;
    return true;
}

static bool list_commands(struct chat *chat, const char *operand, sl_error *error);

static const struct slash_command {
    const char *name, *placeholder, *help; /* an alias has no help, and is not listed */
    bool (*run)(struct chat *chat, const char *operand, sl_error *error);
} slash_commands[] = {
    {"/file", "PATH", "Put a text file before the next message.", attach},
    {"/retry", NULL, "Answer the last message again, with the next seed.", retry},
    {"/undo", NULL, "Take back the last message and its reply.", undo},
    {"/clear", NULL, "Start afresh.", clear},
    {"/set", "[NAME VALUE]", "Change a setting, such as temperature, or show them all.", set},
    {"/system", "[TEXT]", "Set the system message, or remove it.", set_system},
    {"/think", "on|off", "Let the model reason, or ask it not to.", set_thinking},
    {"/save", "PATH", "Write the conversation as Markdown.", save},
    {"/load", "PATH", "Go on with a saved conversation, in place of this one.", load},
    {"/help", NULL, "Show this list.", list_commands},
    {"/exit", NULL, "Leave, as Ctrl-D does.", leave},
    {"/quit", .run = leave},
    {"/bye", .run = leave},
    {0},
};

static bool list_commands(struct chat *chat, const char *operand, sl_error *error)
{
    (void)chat, (void)operand, (void)error;
    for (const struct slash_command *command = slash_commands; command->help; command++)
        fprintf(stderr, "  %-7s %-12s %s\n", command->name, command->placeholder ? command->placeholder : "",
                command->help);
    fputs("Ctrl-C stops a reply. A line that ends with \\ goes on in the next.\n"
          "Up and Ctrl-R find earlier messages. Start with a space to send a word like /this.\n",
          stderr);
    return true;
}

/* A command is a slash and letters only, so that a message can start with a path or a comment. Returns 0
 * otherwise. */
static size_t slash_command_length(const char *line)
{
    size_t length = *line == '/' ? 1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz") : 0;
    return length > 1 && length == strcspn(line, WHITESPACE) ? length : 0;
}

static bool run_slash_command(struct chat *chat, struct string *line, size_t length, sl_error *error)
{
    while (strchr(WHITESPACE, line->items[line->count - 1]))
        line->items[--line->count] = '\0';
    const char *name = line->items, *operand = name + length + strspn(name + length, WHITESPACE);
    struct suggestion suggestion = {.word = name, .length = length};
    for (const struct slash_command *command = slash_commands; command->name; command++) {
        if (strlen(command->name) != length || strncmp(command->name, name, length) != 0)
            suggestion_consider(&suggestion, command->name);
        else if (*operand && !command->placeholder)
            return FAIL_USAGE(error, "%s takes nothing after it; give it alone", command->name);
        else
            return command->run(chat, operand, error);
    }
    return FAIL_USAGE(error, "there is no %.*s; %ssee /help", (int)length, name,
                      suggestion_text(&suggestion).text);
}

/* The loop */

static bool handle_input(struct chat *chat, sl_error *error)
{
    struct string line;
    bool ok = editor_read(&chat->editor, &line, error);
    chat->finished = ok && !line.items;
    if (ok && line.items && line.items[strspn(line.items, WHITESPACE)]) {
        size_t length = slash_command_length(line.items);
        ok = length ? run_slash_command(chat, &line, length, error) : send_message(chat, line.items, error);
        if (ok && !chat->finished && chat->editor.line)
            fputc('\n', stderr);
    }
    free(line.items);
    return ok;
}

static void greet(const struct chat *chat)
{
    struct styles styles = console_styles(STDERR_FILENO);
    fputs(styles.dim, stderr);
    console_print_padded(stderr, chat->settings.model, 0);
    fprintf(stderr,
            ", in a budget of %s.\nCtrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.%s\n",
            size_format(sl_session_budget(chat->session)).text, styles.plain);
}

/* At a terminal, a failure is reported and the user can try again. With piped input it ends the chat, so that
 * a script does not go on as if its message had been answered. */
static bool chat_loop(struct chat *chat, sl_error *error)
{
    bool interactive = chat->editor.line != NULL;
    if (interactive)
        greet(chat);
    while (!chat->finished && !console_interrupted()) {
        if (interactive)
            console_clear_interrupt();
        bool ok = handle_input(chat, error);
        if (interactive)
            console_clear_interrupt();
        if (!ok && (chat->finished || !interactive))
            return false;
        if (!ok && error->status != SL_ERROR_CANCELLED)
            console_notice(chat->console, "%s", error->message);
    }
    return true;
}

/* A missing template is reported before the first message, and reworded, since the library suggests a flag
 * that chat lacks. Other template errors may depend on the conversation, so they are left for later. */
static bool check_template(const sl_model *model, sl_error *error)
{
    sl_error cause = {0};
    sl_free(sl_model_render(model, "{}", &(size_t){0}, &cause));
    return !strstr(cause.message, "no chat template") ||
           FAIL(error, cause.status,
                "the model has no chat template; choose a chat model, or use 'sluice generate --raw'");
}

static bool run(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct chat chat = {.console = console, .settings = *arguments};
    if (replace_text(&chat.dialogue.system, arguments->request.system, error) &&
        models_open(&chat.models, sl_model_open, arguments, console, error) &&
        check_template(chat.models.model, error))
        chat.session = sl_session_open(chat.models.model, &chat.models.options, NULL, error);
    console_clear_bar(console);
    bool ok = chat.session && editor_open(&chat.editor, arguments, console, error) && chat_loop(&chat, error);
    editor_close(&chat.editor);
    sl_session_close(chat.session);
    models_close(&chat.models);
    clear_attached(&chat);
    dialogue_free(&chat.dialogue);
    free(chat.stop);
    return ok;
}

static const struct flag flags[] = {
    {"--metrics", NULL, FLAG_SWITCH, ARGUMENT(metrics), .help = "Show tokens and speed after each reply."},
    {"--no-history", NULL, FLAG_SWITCH, ARGUMENT(no_history),
     .help = "Neither read nor write the file of typed lines."},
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
    .examples = {{"sluice chat HuggingFaceTB/SmolLM2-135M-Instruct",
                  "Download a small model and talk to it."},
                 {"sluice chat model.gguf --budget 6G --no-thinking --system \"Be brief.\"",
                  "Get short answers from a large model, in 6 GiB."}},
    .check = generation_check,
    .run = run,
};
