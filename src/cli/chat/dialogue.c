#include "cli/chat/dialogue.h"

#include "cli/input.h"
#include "cli/output.h"

#include <stdlib.h>
#include <string.h>

void dialogue_truncate(struct dialogue *dialogue, size_t count)
{
    while (dialogue->count > count) {
        const sl_message *message = &dialogue->items[--dialogue->count];
        free((char *)message->text);
        free((char *)message->reasoning);
    }
}

void dialogue_free(struct dialogue *dialogue)
{
    dialogue_truncate(dialogue, 0);
    free(dialogue->items);
    free(dialogue->system);
}

bool dialogue_set_system(struct dialogue *dialogue, const char *text, sl_error *error)
{
    char *copy = text ? strdup(text) : NULL;
    if (text && !copy)
        return FAIL_MEMORY(error);
    free(dialogue->system);
    dialogue->system = copy;
    return true;
}

bool dialogue_put(struct dialogue *dialogue, size_t at, const char *question, const char *answer,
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

uint64_t dialogue_bytes(const struct dialogue *dialogue)
{
    uint64_t bytes = dialogue->system ? strlen(dialogue->system) : 0;
    for (size_t i = 0; i < dialogue->count; i++) {
        const sl_message *message = &dialogue->items[i];
        bytes += strlen(message->text) + (message->reasoning ? strlen(message->reasoning) : 0);
    }
    return bytes;
}

/* The file. Each message is a heading, a blank line, its text and another blank line. A line of text that
 * looks like a heading, after any number of backslashes, is escaped with one more backslash. */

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

bool dialogue_save(const struct dialogue *dialogue, const char *path, sl_error *error)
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

static bool parse(char *rest, const char *path, struct dialogue *out, sl_error *error)
{
    if (!dialogue_set_system(out, take_message(&rest, SL_ROLE_SYSTEM), error))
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

bool dialogue_load(struct dialogue *dialogue, const char *path, sl_error *error)
{
    struct string file;
    struct dialogue loaded = {0};
    bool ok = input_read_text(path, NULL, &file, error) && parse(file.items, path, &loaded, error);
    free(file.items);
    dialogue_free(ok ? dialogue : &loaded);
    if (ok)
        *dialogue = loaded;
    return ok;
}
