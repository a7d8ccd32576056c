#include "text/jinja/lexer.h"

#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

struct jinja_lexer lexer_start(struct vm *vm, const char *source, size_t length)
{
    value text = EMPTY_STRING, newline = str_new(vm, "\n");
    str_write(vm, &text, source, length, false);
    text = str_replace(vm, text, str_new(vm, "\r\n"), newline, -1);
    text = str_replace(vm, text, str_new(vm, "\r"), newline, -1);
    if (text.count && str_at(text, text.count - 1) == '\n') /* Jinja drops one trailing newline */
        text.count--;
    return (struct jinja_lexer){.vm = vm, .source = text, .line = 1};
}

static char peek(const struct jinja_lexer *lexer, size_t ahead)
{
    return str_at(lexer->source, lexer->at + ahead);
}

static size_t after_space(const struct jinja_lexer *lexer, size_t at)
{
    value rest = cut(lexer->source, at, lexer->source.count);
    return lexer->source.count - str_strip(lexer->vm, rest, NONE, SIDE_LEFT).count;
}

/* If a tag closes at `at`, returns the offset of the text that is kept after it. Otherwise returns 0. */
static size_t after_closer(const struct jinja_lexer *lexer, size_t at, char closer)
{
    bool block = closer != '}';
    char sign = str_at(lexer->source, at);
    if (sign == '-' || (block && sign == '+'))
        at++;
    if (!str_has_at(lexer->source, at, (char[]){closer, '}', 0}))
        return 0;
    at += 2;
    if (sign == '-')
        return after_space(lexer, at);
    return block && sign != '+' && str_at(lexer->source, at) == '\n' ? at + 1 : at; /* trim_blocks */
}

static size_t after_opener(const struct jinja_lexer *lexer, size_t at)
{
    return str_at_any(lexer->source, at + 2, "+-") ? at + 3 : at + 2;
}

/* If the tag {% word %} starts at `at`, returns the offset after it. Otherwise returns 0. */
static size_t after_word_tag(const struct jinja_lexer *lexer, size_t at, const char *word)
{
    if (!str_has_at(lexer->source, at, "{%"))
        return 0;
    at = after_space(lexer, after_opener(lexer, at));
    if (!str_has_at(lexer->source, at, word))
        return 0;
    return after_closer(lexer, after_space(lexer, at + strlen(word)), '%');
}

/* The text up to the tag at `end`, less the white space that a - sign or lstrip_blocks removes. */
static value data_before(const struct jinja_lexer *lexer, size_t end)
{
    value source = lexer->source, data = cut(source, lexer->at, end);
    char sign = str_at(source, end + 2);
    if (end == source.count || sign == '+' || (sign != '-' && str_at(source, end + 1) == '{'))
        return data;
    value stripped = str_strip(lexer->vm, data, NONE, SIDE_RIGHT);
    if (sign == '-')
        return stripped;
    for (size_t at = end + 1; at-- > lexer->at + stripped.count;)
        if (at == 0 || str_at(source, at - 1) == '\n')
            return cut(source, lexer->at, at);
    return data;
}

static value read_raw(struct jinja_lexer *lexer, size_t start)
{
    /* trim_blocks does not apply to {% raw %}, so take back the newline. */
    if (str_has_at(lexer->source, start - 3, "%}\n") && str_at(lexer->source, start - 4) != '-')
        start--;
    lexer->at = start;
    for (size_t end = start; end < lexer->source.count; end++) {
        size_t after = after_word_tag(lexer, end, "endraw");
        if (after) {
            value data = data_before(lexer, end);
            lexer->at = after;
            return data;
        }
    }
    vm_fail(lexer->vm, "'raw' is never closed");
}

static size_t after_comment(const struct jinja_lexer *lexer)
{
    for (size_t end = after_opener(lexer, lexer->at); end < lexer->source.count; end++) {
        size_t after = after_closer(lexer, end, '#');
        if (after)
            return after;
    }
    vm_fail(lexer->vm, "a comment is never closed");
}

static enum lexeme_type read_outside_tag(struct jinja_lexer *lexer, value *data)
{
    value source = lexer->source;
    *data = EMPTY_STRING;
    if (lexer->at == source.count)
        return LEXEME_END;
    size_t end = lexer->at, raw = after_word_tag(lexer, end, "raw");
    while (end < source.count && !(str_at(source, end) == '{' && str_at_any(source, end + 1, "{%#")))
        end++;
    if (end > lexer->at) {
        *data = data_before(lexer, end);
        lexer->at = end;
    } else if (raw) {
        *data = read_raw(lexer, raw);
    } else if (peek(lexer, 1) == '#') {
        lexer->at = after_comment(lexer);
    } else {
        lexer->closer = peek(lexer, 1) == '{' ? '}' : '%';
        lexer->at = after_opener(lexer, lexer->at);
        return lexer->closer == '}' ? LEXEME_PRINT : LEXEME_STATEMENT;
    }
    return LEXEME_DATA;
}

/* Reads up to `most` digits, and fails on fewer than `least`. */
static int32_t read_code(struct jinja_lexer *lexer, unsigned base, int least, int most)
{
    uint32_t code = 0;
    int count = 0;
    const char *digits = base == 8 ? "01234567" : DIGITS "abcdefABCDEF";
    for (; count < most && str_at_any(lexer->source, lexer->at, digits); count++) {
        char digit = str_at(lexer->source, lexer->at++);
        code = code * base + (uint32_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (count < least || code > 0x10ffff)
        vm_fail(lexer->vm, "a string has a bad escape");
    return code >= 0xd800 && code <= 0xdfff ? 0xfffd : (int32_t)code;
}

/* Starts after the backslash. */
static void read_escape(struct jinja_lexer *lexer, value *out)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = peek(lexer, 0);
    int32_t c = '\\';
    if (letter == 'N')
        vm_fail(lexer->vm, "the \\N escape is not supported");
    if (letter == '\n') {
        lexer->at++;
        return;
    }
    if (str_at_any(lexer->source, lexer->at, letters)) {
        c = (uint8_t)meanings[strchr(letters, letter) - letters];
        lexer->at++;
    } else if (str_at_any(lexer->source, lexer->at, "xuU")) {
        static const int lengths[] = {['x'] = 2, ['u'] = 4, ['U'] = 8};
        lexer->at++;
        c = read_code(lexer, 16, lengths[(int)letter], lengths[(int)letter]);
    } else if (letter >= '0' && letter <= '7') {
        c = read_code(lexer, 8, 1, 3);
    }
    str_put_char(lexer->vm, out, c, false);
}

static value read_string(struct jinja_lexer *lexer)
{
    char stops[] = {str_at(lexer->source, lexer->at++), '\\', 0};
    value out = EMPTY_STRING;
    for (;;) {
        size_t end = lexer->at;
        for (; !str_at_any(lexer->source, end, stops); end++)
            if (end >= lexer->source.count)
                vm_fail(lexer->vm, "a string is never closed");
        str_append(lexer->vm, &out, cut(lexer->source, lexer->at, end));
        lexer->at = end + 1;
        if (str_at(lexer->source, end) != '\\')
            return out;
        read_escape(lexer, &out);
    }
}

/* If digits follow the next `skip` bytes, consumes and appends both, without underscores between digits. */
static bool read_digits(struct jinja_lexer *lexer, size_t skip, const char *digits, value *out)
{
    if (!str_at_any(lexer->source, lexer->at + skip, digits))
        return false;
    for (size_t end = lexer->at + skip; lexer->at < end || str_at_any(lexer->source, lexer->at, digits);) {
        str_put_char(lexer->vm, out, str_at(lexer->source, lexer->at++), false);
        if (peek(lexer, 0) == '_' && str_at_any(lexer->source, lexer->at + 1, digits))
            lexer->at++;
    }
    return true;
}

static value read_number(struct jinja_lexer *lexer)
{
    int base = peek(lexer, 0) == '0' ? char_radix(peek(lexer, 1)) : 10;
    /* In `pairs.0.1` both numbers are indexes. */
    bool may_be_real = base == 10 && str_at(lexer->source, lexer->at - 1) != '.', real = false;
    lexer->at += base == 10 ? 0 : 2;
    value text = EMPTY_STRING;
    bool any = read_digits(lexer, 0, base == 16 ? DIGITS "abcdefABCDEF" : DIGITS, &text);
    if (may_be_real && peek(lexer, 0) == '.')
        real = read_digits(lexer, 1, DIGITS, &text);
    if (may_be_real && (peek(lexer, 0) | 0x20) == 'e')
        real |= read_digits(lexer, str_at_any(lexer->source, lexer->at + 1, "+-") ? 2 : 1, DIGITS, &text);
    str_put_char(lexer->vm, &text, '\0', false);
    if (real)
        return float_value(strtod(str_bytes(text), NULL));

    char *end;
    unsigned long long integer = strtoull(str_bytes(text), &end, base);
    if (!any || *end || (base == 10 && integer && str_at(text, 0) == '0'))
        vm_fail(lexer->vm, "a number is malformed");
    if (integer > INT64_MAX)
        vm_fail(lexer->vm, "integers beyond 64 bits are not supported");
    return integer_value((int64_t)integer);
}

static bool read_name(struct jinja_lexer *lexer)
{
    size_t start = lexer->at;
    for (size_t next = start; next < lexer->source.count; lexer->at = next) {
        int32_t c = str_next(lexer->source, &next);
        if (c != '_' && !char_is(c, CHAR_LETTER) && !char_is(c, CHAR_DIGIT))
            break;
    }
    return lexer->at > start;
}

static void read_symbol(struct jinja_lexer *lexer)
{
    char c = peek(lexer, 0);
    bool doubled = (c == '/' || c == '*') && peek(lexer, 1) == c;
    if (doubled || (str_at_any(lexer->source, lexer->at, "=!<>") && peek(lexer, 1) == '='))
        lexer->at += 2;
    else
        str_next(lexer->source, &lexer->at);
    if (c == '{')
        lexer->braces++;
    else if (c == '}' && lexer->braces)
        lexer->braces--;
}

static enum lexeme_type read_inside_tag(struct jinja_lexer *lexer, value *constant)
{
    if (lexer->at == lexer->source.count)
        return LEXEME_END;
    size_t after = lexer->braces ? 0 : after_closer(lexer, lexer->at, lexer->closer);
    if (after) {
        lexer->at = after;
        lexer->closer = 0;
        return LEXEME_CLOSE;
    }
    if (str_at_any(lexer->source, lexer->at, "'\"" DIGITS)) {
        *constant = peek(lexer, 0) >= '0' ? read_number(lexer) : read_string(lexer);
        return LEXEME_CONSTANT;
    }
    if (read_name(lexer))
        return LEXEME_NAME;
    read_symbol(lexer);
    return LEXEME_SYMBOL;
}

struct lexeme lexer_next(struct jinja_lexer *lexer)
{
    struct lexeme lexeme = {0};
    do {
        if (lexer->closer)
            lexer->at = after_space(lexer, lexer->at);
        for (; lexer->counted < lexer->at; lexer->counted++)
            lexer->line += str_at(lexer->source, lexer->counted) == '\n';
        lexer->vm->line = lexeme.line = lexer->line;
        lexeme.type = lexer->closer ? read_inside_tag(lexer, &lexeme.constant)
                                    : read_outside_tag(lexer, &lexeme.constant);
        lexeme.spelling = cut(lexer->source, lexer->counted, lexer->at);
    } while (lexeme.type == LEXEME_DATA && !lexeme.constant.count);
    return lexeme;
}
