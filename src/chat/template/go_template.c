/* A recursive-descent translator. The value of each Go pipeline goes into a slot of a Jinja namespace: v.n1,
 * v.n2 and so on. Go's variables and its dot are resolved to slots here, since Jinja's scopes differ. */
#include "chat/template/go_template.h"

#include "base/arith.h"

#include <ctype.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { SOURCE_LIMIT = 64 * KIB, DEPTH_LIMIT = 48, VARIABLE_LIMIT = 128, ROOT_SLOT = 0 };

#define SPACES " \t\r\n"
#define AS_JSON "|tojson(separators=(',', ':'))"

/* The fields that Ollama passes: the Go name, the Jinja key, and for a top-level field its value in Jinja. */
static const struct go_field {
    const char *name, *key, *value;
} fields[] = {
    {"Messages", "messages", "v.messages"},
    {"Response", "response", "turn.assistant"},
    {"Thinking", "thinking", NULL},
    {"System", "system", "turn.system"},
    {"Prompt", "prompt", "turn.user"},
    {"Suffix", "suffix", "''"},
    {"Tools", "tools", "tools or []"},
    {"Think", "think", "enable_thinking|default(v.thinks)"},
    {"IsThinkSet", "is_think_set", "v.thinks or enable_thinking is defined"},
    {"ThinkLevel", "think_level", "reasoning_effort|default('')"},
    {"Role", "role", NULL},
    {"Content", "content", NULL},
    {"Images", "images", NULL},
    {"ToolCalls", "tool_calls", NULL},
    {"ToolName", "name", NULL},
    {"ToolCallID", "tool_call_id", NULL},
    {"ID", "id", NULL},
    {"Function", "function", NULL},
    {"Name", "name", NULL},
    {"Arguments", "arguments", NULL},
    {"Description", "description", NULL},
    {"Parameters", "parameters", NULL},
    {"Properties", "properties", NULL},
    {"Required", "required", NULL},
    {"Type", "type", NULL},
    {"Enum", "enum", NULL},
    {"Items", "items", NULL},
};
enum { MESSAGES, RESPONSE, THINKING }; /* indexes into `fields` */

/* Go's functions. A call becomes `open`, the arguments, and `close`. `second` goes before the second
 * argument, and `later` before each of the rest. */
static const struct go_function {
    const char *name;
    unsigned min_arguments, max_arguments;
    const char *open, *second, *later, *close;
} functions[] = {
    {"and", 1, UINT_MAX, "(", " and ", " and ", ")"},
    {"or", 1, UINT_MAX, "(", " or ", " or ", ")"},
    {"not", 1, 1, "(not ", "", "", ")"},
    {"eq", 2, UINT_MAX, "(", " in [", ", ", "])"},
    {"ne", 2, 2, "(", " != ", "", ")"},
    {"lt", 2, 2, "(", " < ", "", ")"},
    {"le", 2, 2, "(", " <= ", "", ")"},
    {"gt", 2, 2, "(", " > ", "", ")"},
    {"ge", 2, 2, "(", " >= ", "", ")"},
    {"len", 1, 1, "(", "", "", "|length)"},
    {"index", 2, UINT_MAX, "(", "[", "][", "])"},
    {"slice", 2, 3, "(", "[", ":", ":])"},
    {"print", 1, UINT_MAX, "('' ~ ", " ~ ", " ~ ", ")"},
    {"printf", 2, UINT_MAX, "(", "|replace('%v', '%s')|format(", ", ", "))"},
    {"json", 1, 1, "(", "", "", AS_JSON ")"},
    {"currentDate", 0, 0, "strftime_now('%Y-%m-%d')", "", "", ""},
};

/* Ollama merges neighbouring messages of one role, and joins all the system text. */
static const char collation[] =
    "{% set v = namespace(messages=[], system=[], turns=[]) %}"
    "{% for m in messages %}"
    "{% set new = {'role': m.role, 'content': m.content or '', 'thinking': m.reasoning_content or '',"
    " 'tool_calls': m.tool_calls or [], 'name': m.name or '', 'tool_call_id': m.tool_call_id or ''} %}"
    "{% if m.role == 'system' %}{% set v.system = v.system + [new.content] %}{% endif %}"
    "{% if m.role != 'tool' and v.messages and v.messages[-1].role == m.role %}"
    "{% set old = v.messages[-1] %}"
    "{% set v.messages = v.messages[:-1] + [dict(old, content=old.content ~ '\\n\\n' ~ new.content,"
    " tool_calls=old.tool_calls + new.tool_calls)] %}"
    "{% else %}{% set v.messages = v.messages + [new] %}{% endif %}"
    "{% endfor %}"
    "{% set blank = {'system': '', 'user': '', 'assistant': ''} %}";

/* A template that reads .Messages runs once. */
static const char one_turn[] = "{% for turn in [dict(blank, system=v.system|join('\\n\\n'))] %}";

/* Any other template runs once for each exchange. In the last run, its text is cut after .Response. */
static const char each_turn[] =
    "{% set v.turn = blank %}"
    "{% for m in v.messages %}"
    "{% if m.role in ['system', 'user'] and v.turn.assistant or m.role == 'system' and v.turn.user %}"
    "{% set v.turns = v.turns + [v.turn] %}{% set v.turn = blank %}"
    "{% endif %}"
    "{% set v.turn = dict(v.turn, **{m.role: m.content}) %}"
    "{% endfor %}"
    "{% for turn in v.turns + [v.turn] %}{% set v.cut = loop.last and add_generation_prompt %}";

/* The first error is kept. It moves `at` to the end, so that every loop stops. */
struct go_translator {
    const char *at, *end;
    struct string out;
    struct go_variable {
        struct text_span name;
        unsigned slot;
    } variables[VARIABLE_LIMIT];
    unsigned variable_count, slots, dot, depth, loops;
    bool used[COUNT_OF(fields)];
    bool read_response; /* the current pipeline reads .Response */
    bool past_response; /* an earlier action has printed .Response */
    bool failed;
    sl_error *error;
};

static void stop(struct go_translator *t)
{
    t->failed = true;
    t->at = t->end;
}

static void refuse(struct go_translator *t, const char *what, struct text_span word)
{
    if (!t->failed)
        error_set(t->error, SL_ERROR_TEMPLATE, "%s '%.*s'", what, (int)MIN(span_length(word), 40),
                  word.start);
    stop(t);
}

static void refuse_here(struct go_translator *t, const char *what)
{
    refuse(t, what, (struct text_span){t->at, t->end});
}

static void put(struct go_translator *t, const char *bytes, size_t length)
{
    if (!t->failed && !string_append(&t->out, bytes, length, t->error))
        stop(t);
}

static void put_text(struct go_translator *t, const char *text)
{
    put(t, text, strlen(text));
}

/* Writes the pattern with a slot in place of each '@'. The arguments are those slots, as unsigned. */
static void put_slots(struct go_translator *t, const char *pattern, ...)
{
    va_list slots;
    va_start(slots, pattern);
    for (const char *mark; (mark = strchr(pattern, '@')); pattern = mark + 1) {
        char slot[16];
        put(t, pattern, (size_t)(mark - pattern));
        put(t, slot, (size_t)snprintf(slot, sizeof slot, "v.n%u", va_arg(slots, unsigned)));
    }
    va_end(slots);
    put_text(t, pattern);
}

static void put_quoted(struct go_translator *t, const char *start, const char *end)
{
    put_text(t, "'");
    for (const char *c = start; c < end; c++) {
        if (*c == '\\' || *c == '\'' || *c == '\r')
            put_text(t, "\\");
        put(t, *c == '\r' ? "r" : c, 1);
    }
    put_text(t, "'");
}

/* Reading */

static bool is_space(char c)
{
    return c && strchr(SPACES, c);
}

static bool sees(const struct go_translator *t, const char *text)
{
    return span_starts_with((struct text_span){t->at, t->end}, text);
}

static void skip_spaces(struct go_translator *t)
{
    while (t->at < t->end && is_space(*t->at))
        t->at++;
}

static bool take(struct go_translator *t, const char *text)
{
    skip_spaces(t);
    if (!sees(t, text))
        return false;
    t->at += strlen(text);
    return true;
}

static struct text_span take_word(struct go_translator *t)
{
    const char *start = t->at;
    while (t->at < t->end && (isalnum((unsigned char)*t->at) || *t->at == '_'))
        t->at++;
    return (struct text_span){start, t->at};
}

static bool take_keyword(struct go_translator *t, const char *keyword)
{
    skip_spaces(t);
    const char *start = t->at;
    if (span_is(take_word(t), keyword))
        return true;
    t->at = start;
    return false;
}

static void close_action(struct go_translator *t)
{
    if (take(t, "-}}"))
        skip_spaces(t);
    else if (!take(t, "}}"))
        refuse_here(t, "an action is not closed at");
}

/* Enters one more level of nesting, and returns false after a failure. The caller restores the depth. */
static bool descend(struct go_translator *t)
{
    if (++t->depth > DEPTH_LIMIT)
        refuse_here(t, "it nests too deeply at");
    return !t->failed;
}

/* Variables */

static unsigned declare(struct go_translator *t, struct text_span name)
{
    if (t->variable_count == VARIABLE_LIMIT)
        refuse(t, "it has too many variables at", name);
    else
        t->variables[t->variable_count++] = (struct go_variable){name, ++t->slots};
    return t->slots;
}

static unsigned slot_of(struct go_translator *t, struct text_span name)
{
    for (unsigned i = t->variable_count; i-- > 0;)
        if (span_equals(t->variables[i].name, name))
            return t->variables[i].slot;
    if (span_length(name)) /* a bare $ is the root */
        refuse(t, "it has not declared the variable", name);
    return ROOT_SLOT;
}

/* Expressions */

static void translate_pipeline(struct go_translator *t);

static void translate_fields(struct go_translator *t)
{
    while (sees(t, ".")) {
        t->at++;
        struct text_span name = take_word(t);
        size_t i = 0;
        while (i < COUNT_OF(fields) && !span_is(name, fields[i].name))
            i++;
        if (i == COUNT_OF(fields)) {
            refuse(t, "it uses the unknown field", name);
            return;
        }
        t->used[i] = true;
        t->read_response |= i == RESPONSE;
        put_text(t, "['");
        put_text(t, fields[i].key);
        put_text(t, "']");
    }
}

/* The escapes of a quoted string mean the same in Jinja. A raw string, in backticks, has none. */
static void translate_string(struct go_translator *t)
{
    const char *start = t->at, *c = start + 1;
    while (c < t->end && *c != *start)
        c += *start == '"' && *c == '\\' && c + 1 < t->end ? 2 : 1;
    if (c == t->end) {
        refuse_here(t, "a string is not closed at");
        return;
    }
    t->at = c + 1;
    if (*start == '"')
        put(t, start, (size_t)(t->at - start));
    else
        put_quoted(t, start + 1, c);
}

static const struct go_function *find_function(struct text_span name)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (span_is(name, functions[i].name))
            return &functions[i];
    return NULL;
}

/* A number, a constant, or a function that takes no arguments. */
static void translate_word(struct go_translator *t)
{
    bool negative = take(t, "-");
    struct text_span word = take_word(t);
    const struct go_function *function = find_function(word);
    if (!span_length(word)) {
        refuse_here(t, "it cannot be read at");
    } else if (isdigit((unsigned char)*word.start) || span_is(word, "true") || span_is(word, "false")) {
        put_text(t, negative ? "(-" : "(");
        put(t, word.start, span_length(word));
        put_text(t, ")");
    } else if (span_is(word, "nil")) {
        put_text(t, "none");
    } else if (function && !function->max_arguments) {
        put_text(t, function->open);
    } else {
        refuse(t, "it uses the unsupported word", word);
    }
}

static void translate_operand(struct go_translator *t)
{
    if (take(t, "(")) {
        translate_pipeline(t);
        if (!take(t, ")"))
            refuse_here(t, "a parenthesis is not closed at");
    } else if (take(t, "$")) {
        put_slots(t, "@", slot_of(t, take_word(t)));
    } else if (sees(t, ".")) {
        put_slots(t, "@", t->dot);
        if (t->at + 1 >= t->end || !isalpha((unsigned char)t->at[1]))
            t->at++; /* the dot has no field after it */
    } else if (sees(t, "\"") || sees(t, "`")) {
        translate_string(t);
    } else {
        translate_word(t);
    }
    translate_fields(t);
}

static bool ends_command(struct go_translator *t)
{
    skip_spaces(t);
    return t->at == t->end || sees(t, "|") || sees(t, ")") || sees(t, "}}") || sees(t, "-}}");
}

static void start_argument(struct go_translator *t, const struct go_function *function, unsigned index)
{
    if (index > 0)
        put_text(t, index == 1 ? function->second : function->later);
}

/* `piped` is the Jinja for the last argument, or NULL. */
static void translate_command(struct go_translator *t, const char *piped)
{
    skip_spaces(t);
    const char *start = t->at;
    struct text_span name = take_word(t);
    const struct go_function *function = find_function(name);
    if (!function) {
        t->at = start;
        if (piped)
            refuse(t, "it uses the unsupported function", name);
        translate_operand(t);
        return;
    }
    unsigned count = 0;
    put_text(t, function->open);
    while (!ends_command(t)) {
        start_argument(t, function, count++);
        translate_operand(t);
    }
    if (piped) {
        start_argument(t, function, count++);
        put_text(t, piped);
    }
    put_text(t, function->close);
    if (count < function->min_arguments || count > function->max_arguments)
        refuse(t, "it has the wrong number of arguments for", name);
}

static void translate_pipeline(struct go_translator *t)
{
    unsigned depth = t->depth;
    size_t start = t->out.count;
    if (descend(t))
        translate_command(t, NULL);
    while (take(t, "|") && descend(t)) {
        char *piped = string_format(t->error, "%s", t->out.items + start);
        t->out.count = start;
        if (piped)
            translate_command(t, piped);
        else
            stop(t);
        free(piped);
    }
    t->depth = depth;
}

/* Actions */

/* The variables before a pipeline, as in `$i, $message := .Messages`. */
struct go_targets {
    struct text_span names[2];
    unsigned count;
    bool declares;
};

static struct go_targets take_targets(struct go_translator *t)
{
    const char *start = t->at;
    struct go_targets targets = {0};
    while (targets.count < 2 && (!targets.count || take(t, ",")) && take(t, "$"))
        targets.names[targets.count++] = take_word(t);
    targets.declares = targets.count && take(t, ":=");
    if (targets.declares || (targets.count && take(t, "=")))
        return targets;
    t->at = start;
    return (struct go_targets){0};
}

static void assign(struct go_translator *t, const struct go_targets *targets, unsigned index, unsigned from)
{
    struct text_span name = targets->names[index];
    put_slots(t, "{% set @ = @ %}", targets->declares ? declare(t, name) : slot_of(t, name), from);
}

/* Translates the rest of an action, and returns the slot of its value. */
static unsigned evaluate(struct go_translator *t)
{
    unsigned slot = ++t->slots;
    t->read_response = false;
    put_slots(t, "{% set @ = ", slot);
    translate_pipeline(t);
    put_text(t, " %}");
    close_action(t);
    return slot;
}

/* Go prints Ollama's tools and arguments as JSON. */
static void print_slot(struct go_translator *t, unsigned slot)
{
    put_text(t, t->past_response ? "{% if not v.cut %}" : "");
    put_slots(t, "{% if @ is string %}{{ @ }}{% elif @ is defined %}{{ @" AS_JSON " }}{% endif %}", slot,
              slot, slot, slot);
    put_text(t, t->past_response ? "{% endif %}" : "");
}

static void translate_value(struct go_translator *t)
{
    struct go_targets targets = take_targets(t);
    unsigned slot = evaluate(t);
    if (targets.count)
        assign(t, &targets, targets.count - 1, slot);
    else
        print_slot(t, slot);
    t->past_response |= t->read_response;
}

enum go_list_end { AT_END_OF_TEXT, AT_ELSE, AT_END };

static enum go_list_end translate_list(struct go_translator *t);

enum go_block { BLOCK_IF, BLOCK_WITH, BLOCK_RANGE };

static void translate_block(struct go_translator *t, enum go_block kind);

/* Translates what follows a block's first list, through its {{ end }}. */
static void finish_block(struct go_translator *t, enum go_list_end ending)
{
    if (ending == AT_ELSE) {
        put_text(t, "{% else %}");
        bool with = take_keyword(t, "with");
        if (with || take_keyword(t, "if")) {
            translate_block(t, with ? BLOCK_WITH : BLOCK_IF);
            return;
        }
        close_action(t);
        ending = translate_list(t);
    }
    if (ending != AT_END)
        refuse_here(t, "an {{ end }} is missing at");
    close_action(t);
}

/* Starts a loop over a list, or over a map in the order of its keys. Returns the slot of the current item. */
static unsigned open_loop(struct go_translator *t, const struct go_targets *targets, unsigned items)
{
    unsigned key = ++t->slots, item = ++t->slots;
    put_slots(t,
              "{% if @ %}{% for key in (@|sort(case_sensitive=true) if @ is mapping else range(@|length)) %}",
              items, items, items, items);
    put_slots(t, "{% set @ = key %}{% set @ = @[key] %}", key, item, items);
    for (unsigned i = 0; i < targets->count; i++)
        assign(t, targets, i, i + 1 == targets->count ? item : key);
    return item;
}

/* `with` and `range` move the dot until their {{ else }} or {{ end }}. */
static void translate_block(struct go_translator *t, enum go_block kind)
{
    unsigned dot = t->dot, loops = t->loops, variable_count = t->variable_count;
    descend(t);
    struct go_targets targets = take_targets(t);
    unsigned slot = evaluate(t);
    if (kind == BLOCK_RANGE) {
        t->dot = open_loop(t, &targets, slot);
        t->loops++;
    } else {
        if (targets.count)
            assign(t, &targets, targets.count - 1, slot);
        put_slots(t, "{% if @ %}", slot);
        t->dot = kind == BLOCK_WITH ? slot : dot;
    }
    enum go_list_end ending = translate_list(t);
    t->dot = dot;
    t->loops = loops;
    put_text(t, kind == BLOCK_RANGE ? "{% endfor %}" : "");
    finish_block(t, ending);
    put_text(t, "{% endif %}");
    t->variable_count = variable_count;
    t->depth--;
}

static void translate_action(struct go_translator *t)
{
    if (take(t, "/*")) {
        const char *end = memmem(t->at, (size_t)(t->end - t->at), "*/", 2);
        t->at = end ? end + 2 : t->end;
        close_action(t);
    } else if (take_keyword(t, "if")) {
        translate_block(t, BLOCK_IF);
    } else if (take_keyword(t, "with")) {
        translate_block(t, BLOCK_WITH);
    } else if (take_keyword(t, "range")) {
        translate_block(t, BLOCK_RANGE);
    } else if (t->loops && take_keyword(t, "break")) {
        put_text(t, "{% break %}");
        close_action(t);
    } else if (t->loops && take_keyword(t, "continue")) {
        put_text(t, "{% continue %}");
        close_action(t);
    } else {
        translate_value(t);
    }
}

/* Translates the text up to the next action, and says whether there is one. */
static bool translate_text(struct go_translator *t)
{
    const char *start = t->at, *action = memmem(start, (size_t)(t->end - start), "{{", 2);
    const char *end = action ? action : t->end;
    t->at = action ? action + 2 : t->end;
    if (sees(t, "-") && t->at + 1 < t->end && is_space(t->at[1])) {
        t->at++;
        while (end > start && is_space(end[-1]))
            end--;
    }
    if (end > start) {
        put_text(t, "{{ ");
        put_quoted(t, start, end);
        put_text(t, t->past_response ? " if not v.cut }}" : " }}");
    }
    return action && !t->failed;
}

/* Translates text and actions through the keyword of an {{ else }} or {{ end }}, or to the end. */
static enum go_list_end translate_list(struct go_translator *t)
{
    while (translate_text(t)) {
        if (take_keyword(t, "else"))
            return AT_ELSE;
        if (take_keyword(t, "end"))
            return AT_END;
        translate_action(t);
    }
    return AT_END_OF_TEXT;
}

/* Sets up Ollama's variables. Ollama turns thinking on by default if the template reads .Thinking. */
static void put_prologue(struct go_translator *t)
{
    put_text(t, collation);
    put_text(t, t->used[THINKING] ? "{% set v.thinks = true %}" : "{% set v.thinks = false %}");
    put_text(t, t->used[MESSAGES] ? one_turn : each_turn);
    put_slots(t, "{% set @ = {", ROOT_SLOT);
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (!t->used[i] || !fields[i].value)
            continue;
        const char *const member[] = {"'", fields[i].key, "': ", fields[i].value, ", "};
        for (size_t piece = 0; piece < COUNT_OF(member); piece++)
            put_text(t, member[piece]);
    }
    put_text(t, "} %}");
}

bool go_template_translate(const char *source, size_t length, struct string *out, sl_error *error)
{
    if (length > SOURCE_LIMIT)
        return FAIL(error, SL_ERROR_TEMPLATE, "it is over %d KiB", (int)(SOURCE_LIMIT / KIB));
    struct go_translator t = {source, source + length, .error = error};
    if (translate_list(&t) != AT_END_OF_TEXT)
        refuse_here(&t, "an {{ else }} or {{ end }} has no block, before");

    /* The prologue depends on the fields that the body uses. */
    struct string body = t.out;
    t.out = *out;
    put_prologue(&t);
    put(&t, body.count ? body.items : "", body.count);
    put_text(&t, t.used[RESPONSE] ? "{% endfor %}" : "{{ turn.assistant }}{% endfor %}");
    *out = t.out;
    free(body.items);
    return !t.failed;
}
