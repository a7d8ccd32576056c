#include "text/jinja/print.h"

#include "text/jinja/operator.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Writes the fewest digits that read back as the same double, as repr does. */
static void put_float(struct vm *vm, value *out, double real)
{
    if (!isfinite(real)) {
        str_put(vm, out, real < 0 ? "-" : "");
        str_put(vm, out, isnan(real) ? "nan" : "inf");
        return;
    }
    char text[32];
    int decimals = -1;
    do {
        decimals++;
        vm_spend(vm, 32);
        snprintf(text, sizeof text, "%.*e", decimals, real);
    } while (decimals < 16 && strtod(text, NULL) != real);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        str_put(vm, out, text);
    else
        str_printf(vm, out, false, "%.*f", MAX(decimals - exponent, 1), real);
}

static void put_number(struct vm *vm, value *out, value v)
{
    if (v.kind == KIND_FLOAT)
        put_float(vm, out, v.real);
    else if (v.huge)
        str_printf(vm, out, false, "%" PRIu64, (uint64_t)v.integer);
    else
        str_printf(vm, out, false, "%" PRId64, v.integer);
}

enum quote_style { QUOTE_PYTHON, QUOTE_JSON, QUOTE_JSON_ASCII };

static bool needs_escape(int32_t c, char quote, enum quote_style quoting)
{
    if (c < ' ' || c == quote || c == '\\')
        return true;
    return c > '~' && (quoting == QUOTE_PYTHON ? !char_is(c, CHAR_PRINTABLE) : quoting == QUOTE_JSON_ASCII);
}

static void put_escape(struct vm *vm, value *out, int32_t c, enum quote_style quoting, bool literal)
{
    static const char letters[128] = {['"'] = '"',  ['\''] = '\'', ['\\'] = '\\', ['\n'] = 'n',
                                      ['\r'] = 'r', ['\t'] = 't',  ['\b'] = 'b',  ['\f'] = 'f'};
    bool python = quoting == QUOTE_PYTHON;
    if (c < 128 && letters[c] && !(python && (c == '\b' || c == '\f')))
        str_write(vm, out, (char[]){'\\', letters[c]}, 2, literal);
    else if (c <= 0xffff)
        str_printf(vm, out, literal, python && c <= 0xff ? "\\x%02x" : "\\u%04x", c);
    else if (python)
        str_printf(vm, out, literal, "\\U%08x", c);
    else
        str_printf(vm, out, literal, "\\u%04x\\u%04x", 0xd7c0 + (c >> 10), 0xdc00 + (c & 0x3ff));
}

static void put_quoted(struct vm *vm, value *out, value s, enum quote_style quoting)
{
    vm_spend(vm, s.count / 4);
    bool single = quoting == QUOTE_PYTHON &&
                  (!memchr(str_bytes(s), '\'', s.count) || memchr(str_bytes(s), '"', s.count));
    const char *quote = single ? "'" : "\"";
    str_put(vm, out, quote);
    size_t copied = 0;
    for (size_t at = 0; at < s.count;) {
        size_t start = at;
        int32_t c = str_next(s, &at);
        if (!needs_escape(c, *quote, quoting))
            continue;
        str_append(vm, out, cut(s, copied, start));
        put_escape(vm, out, c, quoting, str_is_literal(s, start));
        copied = at;
    }
    str_append(vm, out, cut(s, copied, s.count));
    str_put(vm, out, quote);
}

static void put_repr(struct vm *vm, value *out, value v);

static void put_items(struct vm *vm, value *out, const char *opener, value v, const char *closer)
{
    vm_enter(vm);
    str_put(vm, out, opener);
    for (size_t i = 0; i < v.count; i++) {
        if (i)
            str_put(vm, out, v.kind == KIND_DICT && i % 2 ? ": " : ", ");
        put_repr(vm, out, items_of(v)[i]);
    }
    str_put(vm, out, closer);
}

static void put_repr(struct vm *vm, value *out, value v)
{
    switch (v.kind) {
    case KIND_UNDEFINED: str_put(vm, out, "Undefined"); break;
    case KIND_NONE: str_put(vm, out, "None"); break;
    case KIND_BOOLEAN: str_put(vm, out, v.integer ? "True" : "False"); break;
    case KIND_INTEGER:
    case KIND_FLOAT: put_number(vm, out, v); break;
    case KIND_STRING:
        str_put(vm, out, v.safe ? "Markup(" : "");
        put_quoted(vm, out, v, QUOTE_PYTHON);
        str_put(vm, out, v.safe ? ")" : "");
        break;
    case KIND_LIST: put_items(vm, out, "[", v, "]"); break;
    case KIND_TUPLE: put_items(vm, out, "(", v, v.count == 1 ? ",)" : ")"); break;
    case KIND_DICT: put_items(vm, out, "{", v, "}"); break;
    case KIND_KEYS:
    case KIND_VALUES:
    case KIND_ITEMS:
        str_put(vm, out, value_type(v));
        put_items(vm, out, "([", v, "])");
        break;
    case KIND_NAMESPACE: put_items(vm, out, "<Namespace {", items_of(v)[NAMESPACE_DICT], "}>"); break;
    default: vm_fail(vm, "printing a %s is not supported", value_type(v));
    }
}

static value print_repr(struct vm *vm, value v)
{
    value out = EMPTY_STRING;
    put_repr(vm, &out, v);
    return out;
}

value print_str(struct vm *vm, value v)
{
    if (v.kind == KIND_STRING)
        return v;
    return v.kind == KIND_UNDEFINED ? EMPTY_STRING : print_repr(vm, v);
}

/* ---- json.dumps ---- */

static void put_json(struct vm *vm, value *out, value v, const struct json_style *style, int level);

static void put_json_break(struct vm *vm, value *out, const struct json_style *style, int level)
{
    if (!is_given(style->indent))
        return;
    str_put(vm, out, "\n");
    str_repeat(vm, out, style->indent, level);
}

static void put_json_key(struct vm *vm, value *out, value key, const struct json_style *style)
{
    if (key.kind != KIND_STRING && key.kind != KIND_NONE && !is_number(key))
        value_reject(vm, key, "a JSON key");
    const char *quote = key.kind == KIND_STRING ? "" : "\"";
    str_put(vm, out, quote);
    put_json(vm, out, key, style, 0);
    str_put(vm, out, quote);
    str_append(vm, out, style->key_separator);
}

static value sort_dict(struct vm *vm, value dict)
{
    value pairs = value_sort(vm, dict_view(vm, dict, KIND_ITEMS), dict_view(vm, dict, KIND_KEYS), false);
    value sorted = EMPTY_DICT;
    for (size_t i = 0; i < pairs.count; i++)
        list_extend(vm, &sorted, items_of(pairs)[i]);
    return sorted;
}

static void put_json_container(struct vm *vm, value *out, value v, const struct json_style *style, int level)
{
    bool object = v.kind == KIND_DICT;
    if (object && style->sort_keys)
        v = sort_dict(vm, v);
    vm_enter(vm);
    str_put(vm, out, object ? "{" : "[");
    for (size_t i = 0; i < v.count; i += object ? 2 : 1) {
        if (i)
            str_append(vm, out, style->item_separator);
        put_json_break(vm, out, style, level + 1);
        if (object)
            put_json_key(vm, out, items_of(v)[i], style);
        put_json(vm, out, items_of(v)[object ? i + 1 : i], style, level + 1);
    }
    if (v.count)
        put_json_break(vm, out, style, level);
    str_put(vm, out, object ? "}" : "]");
}

static void put_json(struct vm *vm, value *out, value v, const struct json_style *style, int level)
{
    if (v.kind == KIND_STRING)
        put_quoted(vm, out, v, style->ascii ? QUOTE_JSON_ASCII : QUOTE_JSON);
    else if (v.kind == KIND_DICT || v.kind == KIND_LIST || v.kind == KIND_TUPLE)
        put_json_container(vm, out, v, style, level);
    else if (v.kind == KIND_NONE)
        str_put(vm, out, "null");
    else if (v.kind == KIND_BOOLEAN)
        str_put(vm, out, v.integer ? "true" : "false");
    else if (v.kind == KIND_FLOAT && isnan(v.real))
        str_put(vm, out, "NaN");
    else if (v.kind == KIND_FLOAT && isinf(v.real))
        str_put(vm, out, v.real < 0 ? "-Infinity" : "Infinity");
    else if (is_number(v))
        put_number(vm, out, v);
    else
        value_reject(vm, v, "something that JSON can hold");
}

value print_json(struct vm *vm, value v, const struct json_style *style)
{
    value out = EMPTY_STRING;
    put_json(vm, &out, v, style, 0);
    return out;
}

/* ---- The % operator and str.format ---- */

/* One conversion. The % operator and str.format each parse their own syntax into this. */
struct format_spec {
    value fill;                    /* one character, or empty for a space */
    char align, sign, comma, type; /* 0 where absent; `align` then means '<' */
    bool alternate;
    int64_t width, precision; /* a negative precision is absent */
};

struct format_reader {
    struct vm *vm;
    value text;
    size_t at;
    value positional, keywords; /* the arguments that the fields refer to */
    int64_t next;               /* the positional argument that the next %s or {} takes */
};

/* Consumes and returns the next byte if it is one of `set`. Otherwise returns 0. */
static char accept(struct format_reader *reader, const char *set)
{
    return str_at_any(reader->text, reader->at, set) ? str_at(reader->text, reader->at++) : '\0';
}

/* Consumes and returns everything before the next byte that is one of `stops`. */
static value read_until(struct format_reader *reader, const char *stops)
{
    size_t start = reader->at;
    while (reader->at < reader->text.count && !str_at_any(reader->text, reader->at, stops))
        reader->at++;
    vm_spend(reader->vm, 1 + reader->at - start);
    return cut(reader->text, start, reader->at);
}

/* Copies the text before the next field, in which a doubled delimiter stands for itself. Consumes and returns
 * the delimiter that ends that text, or returns 0 at the end. */
static char copy_until_field(struct format_reader *reader, value *out, const char *delimiters)
{
    for (;;) {
        str_append(reader->vm, out, read_until(reader, delimiters));
        char delimiter = accept(reader, delimiters);
        if (!accept(reader, (char[]){delimiter, 0}))
            return delimiter;
        str_append(reader->vm, out, cut(reader->text, reader->at - 1, reader->at));
    }
}

static int64_t read_count(struct format_reader *reader)
{
    int64_t count = 0;
    while (accept(reader, "0123456789")) {
        vm_spend(reader->vm, 1);
        count = MIN(count * 10 + (str_at(reader->text, reader->at - 1) - '0'), INT32_MAX);
    }
    return count;
}

static _Noreturn void fail_format(const struct format_reader *reader)
{
    vm_fail(reader->vm, "the format '%.*s' is malformed or not supported", STR_SHOWN(reader->text));
}

static value justify(struct vm *vm, value prefix, value body, const struct format_spec *spec)
{
    value fill = spec->fill.count ? spec->fill : str_new(vm, " "), out = EMPTY_STRING;
    int64_t missing = MAX(spec->width - prefix.count - (int64_t)str_length(vm, body), 0);
    int64_t before = spec->align == '>' ? missing : 0;
    if (spec->align == '^')
        before = missing / 2;
    int64_t between = spec->align == '=' ? missing : 0;
    str_repeat(vm, &out, fill, before);
    str_append(vm, &out, prefix);
    str_repeat(vm, &out, fill, between);
    str_append(vm, &out, body);
    str_repeat(vm, &out, fill, missing - before - between);
    return out;
}

static value format_text(struct vm *vm, value s, const struct format_spec *spec)
{
    if (spec->precision >= 0)
        s = cut(s, 0, str_offset(vm, s, (size_t)spec->precision));
    return justify(vm, EMPTY_STRING, s, spec);
}

static value integer_digits(struct vm *vm, uint64_t magnitude, const struct format_spec *spec, value *prefix)
{
    unsigned base = char_radix(spec->type);
    if (spec->alternate && base != 10)
        str_printf(vm, prefix, false, "0%c", spec->type);
    char text[65] = "", *first = text + 64;
    const char *alphabet = spec->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    do {
        *--first = alphabet[magnitude % base];
        magnitude /= base;
    } while (magnitude);
    return str_pad(vm, str_new(vm, first), spec->precision, str_new(vm, "0"), SIDE_LEFT);
}

static value float_digits(struct vm *vm, double magnitude, const struct format_spec *spec)
{
    if (!spec->type && spec->precision < 0)
        return print_repr(vm, float_value(magnitude));
    int precision = spec->precision < 0 ? 6 : (int)MIN(spec->precision, 1000);
    value digits = EMPTY_STRING;
    if (spec->type == '%') {
        str_printf(vm, &digits, false, "%.*f%%", precision, magnitude * 100);
        return digits;
    }
    char type = spec->type ? spec->type : 'g';
    char plain[] = {'%', '.', '*', type, 0}, alternate[] = {'%', '#', '.', '*', type, 0};
    str_printf(vm, &digits, false, spec->alternate ? alternate : plain, precision, magnitude);

    /* With no type, Python formats as 'g' but adds ".0" or an exponent to what would look like an integer. */
    struct format_reader reader = {.vm = vm, .text = digits};
    if (spec->type || read_until(&reader, ".en").count < digits.count)
        return digits;
    if ((int)digits.count < precision) {
        str_put(vm, &digits, ".0");
        return digits;
    }
    size_t kept = str_strip(vm, digits, str_new(vm, "0"), SIDE_RIGHT).count;
    return float_digits(vm, magnitude,
                        &(struct format_spec){.type = 'e', .precision = kept ? (int)kept - 1 : 0});
}

static value group_thousands(struct vm *vm, value digits, char comma)
{
    size_t whole = 0;
    while (str_at_any(digits, whole, "0123456789"))
        whole++;
    value out = EMPTY_STRING;
    for (size_t at = 0; at < digits.count; at++) {
        if (at && at < whole && (whole - at) % 3 == 0)
            str_put_char(vm, &out, comma, false);
        str_append(vm, &out, cut(digits, at, at + 1));
    }
    return out;
}

static value format_number(struct vm *vm, value v, const struct format_spec *spec)
{
    bool integral = spec->type ? strchr("bdiouxX", spec->type) != NULL : is_integer(v);
    bool negative = integral ? need_integer(vm, v) < 0 : signbit(need_number(vm, v));
    value prefix = EMPTY_STRING;
    if (negative || spec->sign == '+' || spec->sign == ' ')
        str_put_char(vm, &prefix, negative ? '-' : spec->sign, false);
    value digits =
        integral ? integer_digits(vm, negative ? -(uint64_t)v.integer : (uint64_t)v.integer, spec, &prefix)
                 : float_digits(vm, fabs(need_number(vm, v)), spec);
    return justify(vm, prefix, spec->comma ? group_thousands(vm, digits, spec->comma) : digits, spec);
}

/* The 'c' conversion. A number has no marks and may come from a user, so its character counts as literal. */
static value format_character(struct vm *vm, value v)
{
    if (v.kind == KIND_STRING && str_length(vm, v) == 1)
        return v;
    int64_t c = need_integer(vm, v);
    if (c < 0 || c > 0x10ffff)
        vm_fail(vm, "a character code is out of range");
    value s = EMPTY_STRING;
    str_put_char(vm, &s, (int32_t)c, true);
    return s;
}

/* Returns the positional argument for an integer key, and the keyword argument for a string. */
static value argument_of(const struct format_reader *reader, value key)
{
    struct vm *vm = reader->vm;
    if (key.kind == KIND_INTEGER) {
        if (key.integer >= reader->positional.count)
            vm_fail(vm, "the format has too few arguments");
        return items_of(reader->positional)[key.integer];
    }
    const value *item = dict_find(vm, need_dict(vm, reader->keywords), key);
    if (!item)
        vm_fail(vm, "the format has no argument '%.*s'", STR_SHOWN(key));
    return *item;
}

static int64_t read_percent_count(struct format_reader *reader)
{
    if (!accept(reader, "*"))
        return read_count(reader);
    int64_t count = need_integer(reader->vm, argument_of(reader, integer_value(reader->next++)));
    return MAX(MIN(count, INT32_MAX), -INT32_MAX);
}

static struct format_spec read_percent_spec(struct format_reader *reader)
{
    struct format_spec spec = {.align = '>', .precision = -1};
    bool left = false, zeros = false;
    for (char flag = accept(reader, "-0#+ "); flag; flag = accept(reader, "-0#+ ")) {
        vm_spend(reader->vm, 1);
        left |= flag == '-';
        zeros |= flag == '0';
        spec.alternate |= flag == '#';
        if (flag == '+' || (flag == ' ' && !spec.sign))
            spec.sign = flag;
    }
    spec.width = read_percent_count(reader);
    if (accept(reader, "."))
        spec.precision = read_percent_count(reader);
    accept(reader, "hlL");
    spec.type = accept(reader, "srcdiouxXeEfFgG");
    if (!spec.type)
        fail_format(reader);
    if (left || spec.width < 0) {
        spec.align = '<';
        spec.width = MAX(spec.width, -spec.width);
    } else if (zeros && !strchr("src", spec.type)) {
        spec.align = '=';
        spec.fill = str_new(reader->vm, "0");
    }
    return spec;
}

static value format_percent_field(struct vm *vm, value v, const struct format_spec *spec, bool escape)
{
    if (!strchr("src", spec->type)) {
        bool truncate = v.kind == KIND_FLOAT && strchr("diu", spec->type);
        return format_number(vm, truncate ? operator_truncate(vm, v.real) : v, spec);
    }
    if (spec->type == 'c')
        v = format_character(vm, v);
    value s = spec->type == 'r' ? print_repr(vm, v) : print_str(vm, v);
    return format_text(vm, escape ? str_escape_html(vm, s) : s, spec);
}

value print_percent_format(struct vm *vm, value format, value operand)
{
    value operands = operand.kind == KIND_TUPLE ? operand : LIST_OF(vm, KIND_TUPLE, operand);
    value out = str_with_safety(EMPTY_STRING, format.safe);
    struct format_reader reader = {vm, format, .positional = operands, .keywords = operand};
    while (copy_until_field(&reader, &out, "%")) {
        if (accept(&reader, "(")) {
            reader.positional = LIST_OF(vm, KIND_TUPLE, argument_of(&reader, read_until(&reader, ")")));
            reader.next = 0;
            accept(&reader, ")");
        }
        struct format_spec spec = read_percent_spec(&reader);
        value v = argument_of(&reader, integer_value(reader.next++));
        str_append(vm, &out, format_percent_field(vm, v, &spec, format.safe));
    }
    /* Python allows an unused operand if it could be a mapping, which to it means anything with []. */
    bool keyed = operand.kind == KIND_DICT || operand.kind == KIND_LIST || operand.kind == KIND_UNDEFINED;
    if (reader.next < reader.positional.count && !keyed)
        vm_fail(vm, "the format has too many arguments");
    return out;
}

static struct format_spec read_brace_spec(struct format_reader *reader, bool numeric)
{
    struct format_spec spec = {.precision = -1};
    size_t second = str_offset(reader->vm, reader->text, 1);
    if (str_at_any(reader->text, second, "<>=^")) {
        spec.fill = cut(reader->text, 0, second);
        reader->at = second;
    }
    spec.align = accept(reader, "<>=^");
    spec.sign = accept(reader, "+- ");
    spec.alternate = accept(reader, "#");
    bool zeros = accept(reader, "0");
    if (zeros && !spec.fill.count)
        spec.fill = str_new(reader->vm, "0");
    if (!spec.align && numeric)
        spec.align = zeros ? '=' : '>';
    spec.width = read_count(reader);
    spec.comma = accept(reader, numeric && !zeros ? ",_" : "");
    if (accept(reader, "."))
        spec.precision = read_count(reader);
    const char *number_types = spec.comma ? "deEfFgG%" : "bcdoxXeEfFgG%";
    spec.type = accept(reader, numeric ? number_types : "s");
    if (reader->at < reader->text.count)
        fail_format(reader);
    return spec;
}

static value format_brace_field(struct vm *vm, value v, value spec_text)
{
    if (!spec_text.count)
        return print_str(vm, v);
    struct format_spec spec =
        read_brace_spec(&(struct format_reader){.vm = vm, .text = spec_text}, is_number(v));
    if (spec.type == 'c')
        return format_text(vm, format_character(vm, v), &spec);
    return is_number(v) ? format_number(vm, v, &spec) : format_text(vm, need_string(vm, v), &spec);
}

static value read_field(struct format_reader *reader)
{
    struct vm *vm = reader->vm;
    value name = read_until(reader, ".[!:}");
    value v = argument_of(reader, name.count ? str_as_key(vm, name) : integer_value(reader->next++));
    while (str_at_any(reader->text, reader->at, ".[")) {
        if (accept(reader, ".[") == '.') {
            v = operator_attribute(vm, v, read_until(reader, ".[!:}"));
        } else {
            v = operator_item(vm, v, str_as_key(vm, read_until(reader, "]")));
            accept(reader, "]");
        }
    }
    if (!accept(reader, "!"))
        return v;
    char conversion = accept(reader, "sr");
    if (!conversion)
        fail_format(reader);
    return conversion == 's' ? print_str(vm, v) : print_repr(vm, v);
}

/* Reads the specification after the colon, and substitutes the fields nested in it, as in {:{width}}. */
static value read_spec_text(struct format_reader *reader)
{
    value text = read_until(reader, "{}");
    while (accept(reader, "{")) {
        str_append(reader->vm, &text, print_str(reader->vm, read_field(reader)));
        if (!accept(reader, "}"))
            fail_format(reader);
        str_append(reader->vm, &text, read_until(reader, "{}"));
    }
    return text;
}

value print_brace_format(struct vm *vm, value format, value positional, value keywords)
{
    value out = str_with_safety(EMPTY_STRING, format.safe);
    struct format_reader reader = {vm, format, .positional = positional, .keywords = keywords};
    for (char brace; (brace = copy_until_field(&reader, &out, "{}"));) {
        if (brace == '}')
            fail_format(&reader);
        value v = read_field(&reader);
        value spec_text = accept(&reader, ":") ? read_spec_text(&reader) : EMPTY_STRING;
        if (!accept(&reader, "}"))
            fail_format(&reader);
        value field = format_brace_field(vm, v, spec_text);
        str_append(vm, &out, format.safe ? str_escape_html(vm, field) : field);
    }
    return out;
}
