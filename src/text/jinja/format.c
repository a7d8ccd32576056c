/* The % operator and str.format. Both read their own syntax into one kind of specification. */
#include "text/jinja/edit.h"
#include "text/jinja/operator.h"
#include "text/jinja/print.h"

#include <math.h>
#include <string.h>

struct spec {
    value fill;                    /* one character, or empty for a space */
    char align, sign, comma, type; /* 0 where absent */
    bool alternate;
    int64_t width, precision; /* a negative precision is absent */
};

/* The format string, and how far it has been read. */
struct reader {
    struct vm *vm;
    value text;
    size_t at;
};

/* Takes the next byte if it is one of `set`. */
static char accept(struct reader *reader, const char *set)
{
    return str_at_any(reader->text, reader->at, set) ? str_at(reader->text, reader->at++) : '\0';
}

/* Takes everything before the next of `stops`. */
static value read_until(struct reader *reader, const char *stops)
{
    size_t start = reader->at;
    while (reader->at < reader->text.count && !str_at_any(reader->text, reader->at, stops))
        reader->at++;
    vm_spend(reader->vm, 1 + reader->at - start);
    return cut(reader->text, start, reader->at);
}

static int64_t read_count(struct reader *reader)
{
    int64_t count = 0;
    for (char digit; (digit = accept(reader, "0123456789")); vm_spend(reader->vm, 1))
        count = MIN(count * 10 + (digit - '0'), INT32_MAX);
    return count;
}

static _Noreturn void fail_format(const struct reader *reader)
{
    vm_fail(reader->vm, "the format '%.*s' is malformed or not supported", STR_SHOWN(reader->text));
}

static value justify(struct vm *vm, value prefix, value body, const struct spec *spec, char usual_align)
{
    int align = spec->align ? spec->align : usual_align;
    value fill = spec->fill.count ? spec->fill : str_new(vm, " "), out = EMPTY_STRING;
    int64_t missing = MAX(spec->width - prefix.count - (int64_t)str_length(vm, body), 0);
    int64_t before = align == '>' ? missing : align == '^' ? missing / 2 : 0;
    int64_t between = align == '=' ? missing : 0;
    str_repeat(vm, &out, fill, before);
    str_append(vm, &out, prefix);
    str_repeat(vm, &out, fill, between);
    str_append(vm, &out, body);
    str_repeat(vm, &out, fill, missing - before - between);
    return out;
}

static value format_text(struct vm *vm, value s, const struct spec *spec, char usual_align)
{
    if (spec->precision >= 0)
        s = cut(s, 0, str_offset(vm, s, (size_t)spec->precision));
    return justify(vm, EMPTY_STRING, s, spec, usual_align);
}

static value integer_digits(struct vm *vm, uint64_t magnitude, const struct spec *spec, value *prefix)
{
    unsigned base = spec->type == 'b' ? 2 : spec->type == 'o' ? 8 : (spec->type | 0x20) == 'x' ? 16 : 10;
    if (spec->alternate && base != 10)
        str_printf(vm, prefix, false, "0%c", spec->type);
    char text[65] = "", *first = text + 64;
    do
        *--first = (spec->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef")[magnitude % base];
    while (magnitude /= base);
    return edit_pad(vm, str_new(vm, first), spec->precision, str_new(vm, "0"), SIDE_LEFT);
}

static value float_digits(struct vm *vm, double magnitude, const struct spec *spec)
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

    /* Without a type it is 'g', except that a result never looks like an integer. */
    struct reader reader = {vm, digits, 0};
    if (spec->type || read_until(&reader, ".en").count < digits.count)
        return digits;
    if ((int)digits.count < precision) {
        str_put(vm, &digits, ".0");
        return digits;
    }
    size_t kept = edit_strip(vm, digits, str_new(vm, "0"), SIDE_RIGHT).count;
    return float_digits(vm, magnitude, &(struct spec){.type = 'e', .precision = kept ? (int)kept - 1 : 0});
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

static value format_number(struct vm *vm, value v, const struct spec *spec)
{
    bool integral = spec->type ? strchr("bdiouxX", spec->type) != NULL : is_integer(v);
    bool negative = integral ? need_integer(vm, v) < 0 : signbit(need_number(vm, v));
    value prefix = str_new(vm, negative ? "-" : spec->sign == '+' ? "+" : spec->sign == ' ' ? " " : "");
    value digits =
        integral ? integer_digits(vm, negative ? -(uint64_t)v.integer : (uint64_t)v.integer, spec, &prefix)
                 : float_digits(vm, fabs(need_number(vm, v)), spec);
    return justify(vm, prefix, spec->comma ? group_thousands(vm, digits, spec->comma) : digits, spec, '>');
}

/* Numbers do not remember where they came from, so a character made from one counts as literal. */
static value character(struct vm *vm, value v)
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

static value take_operand(struct vm *vm, value *operands)
{
    if (!operands->count)
        vm_fail(vm, "the format has too few arguments");
    value first = items_of(*operands)[0];
    *operands = cut(*operands, 1, operands->count);
    return first;
}

static int64_t read_percent_count(struct reader *reader, value *operands)
{
    if (!accept(reader, "*"))
        return read_count(reader);
    int64_t count = need_integer(reader->vm, take_operand(reader->vm, operands));
    return MAX(MIN(count, INT32_MAX), -INT32_MAX);
}

static struct spec read_percent_spec(struct reader *reader, value *operands)
{
    struct spec spec = {.precision = -1};
    bool left = false, zeros = false;
    for (char flag; (flag = accept(reader, "-0#+ ")); vm_spend(reader->vm, 1)) {
        left |= flag == '-';
        zeros |= flag == '0';
        spec.alternate |= flag == '#';
        if (flag == '+' || (flag == ' ' && !spec.sign))
            spec.sign = flag;
    }
    spec.width = read_percent_count(reader, operands);
    if (accept(reader, "."))
        spec.precision = read_percent_count(reader, operands);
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

static value format_percent_field(struct vm *vm, value v, const struct spec *spec, bool escape)
{
    if (!strchr("src", spec->type)) {
        bool truncate = v.kind == KIND_FLOAT && strchr("diu", spec->type);
        return format_number(vm, truncate ? operator_truncate(vm, v.real) : v, spec);
    }
    value s = spec->type == 's' ? print_str(vm, v) : spec->type == 'r' ? print_repr(vm, v) : character(vm, v);
    return format_text(vm, escape ? edit_escape(vm, s) : s, spec, '>');
}

static value need_item(struct vm *vm, value container, value key)
{
    const value *item = dict_find(vm, need_dict(vm, container), key);
    if (!item)
        vm_fail(vm, "the format has no argument '%.*s'", STR_SHOWN(key));
    return *item;
}

value format_percent(struct vm *vm, value format, value operand)
{
    value operands = operand.kind == KIND_TUPLE ? operand : LIST_OF(vm, KIND_TUPLE, operand);
    value out = str_with_safety(EMPTY_STRING, format.safe);
    struct reader reader = {vm, format, 0};
    for (;;) {
        str_append(vm, &out, read_until(&reader, "%"));
        if (!accept(&reader, "%"))
            break;
        if (accept(&reader, "%")) {
            str_append(vm, &out, cut(format, reader.at - 1, reader.at));
            continue;
        }
        if (accept(&reader, "(")) {
            operands = LIST_OF(vm, KIND_TUPLE, need_item(vm, operand, read_until(&reader, ")")));
            accept(&reader, ")");
        }
        struct spec spec = read_percent_spec(&reader, &operands);
        str_append(vm, &out, format_percent_field(vm, take_operand(vm, &operands), &spec, format.safe));
    }
    /* Python lets anything with keys go unused, and a list passes for that. */
    bool keyed = operand.kind == KIND_DICT || operand.kind == KIND_LIST || operand.kind == KIND_UNDEFINED;
    if (operands.count && !keyed)
        vm_fail(vm, "the format has too many arguments");
    return out;
}

static struct spec read_brace_spec(struct reader *reader, bool numeric)
{
    struct spec spec = {.precision = -1};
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
    if (zeros && numeric && !spec.align)
        spec.align = '=';
    spec.width = read_count(reader);
    spec.comma = accept(reader, numeric && !zeros ? ",_" : "");
    if (accept(reader, "."))
        spec.precision = read_count(reader);
    spec.type = accept(reader, !numeric ? "s" : spec.comma ? "deEfFgG%" : "bcdoxXeEfFgG%");
    if (reader->at < reader->text.count)
        fail_format(reader);
    return spec;
}

static value format_brace_field(struct vm *vm, value v, value spec_text)
{
    if (!spec_text.count)
        return print_str(vm, v);
    struct spec spec = read_brace_spec(&(struct reader){vm, spec_text, 0}, is_number(v));
    if (spec.type == 'c')
        return format_text(vm, character(vm, v), &spec, '>');
    return is_number(v) ? format_number(vm, v, &spec) : format_text(vm, need_string(vm, v), &spec, '<');
}

struct brace_arguments {
    value positional, keywords;
    int64_t next;
};

/* Digits are an index and anything else is a name. */
static value read_key(struct reader *reader, const char *stops)
{
    struct reader key = {reader->vm, read_until(reader, stops), 0};
    int64_t index = read_count(&key);
    return key.at && key.at == key.text.count ? integer_value(index) : key.text;
}

static value read_field(struct reader *reader, struct brace_arguments *arguments)
{
    struct vm *vm = reader->vm;
    value key = read_key(reader, ".[!:}");
    if (key.kind == KIND_STRING && !key.count)
        key = integer_value(arguments->next++);
    if (key.kind == KIND_INTEGER && key.integer >= arguments->positional.count)
        vm_fail(vm, "the format has too few arguments");
    value v = key.kind == KIND_INTEGER ? items_of(arguments->positional)[key.integer]
                                       : need_item(vm, arguments->keywords, key);
    for (char opener; (opener = accept(reader, ".["));) {
        v = opener == '.' ? operator_attribute(vm, v, read_until(reader, ".[!:}"))
                          : operator_item(vm, v, read_key(reader, "]"));
        accept(reader, opener == '[' ? "]" : "");
    }
    if (!accept(reader, "!"))
        return v;
    char conversion = accept(reader, "sr");
    if (!conversion)
        fail_format(reader);
    return conversion == 's' ? print_str(vm, v) : print_repr(vm, v);
}

/* What follows the colon, in which further fields may stand. */
static value read_spec_text(struct reader *reader, struct brace_arguments *arguments)
{
    value text = read_until(reader, "{}");
    while (accept(reader, "{")) {
        str_append(reader->vm, &text, print_str(reader->vm, read_field(reader, arguments)));
        if (!accept(reader, "}"))
            fail_format(reader);
        str_append(reader->vm, &text, read_until(reader, "{}"));
    }
    return text;
}

value format_braces(struct vm *vm, value format, value positional, value keywords)
{
    struct brace_arguments arguments = {positional, keywords, 0};
    value out = str_with_safety(EMPTY_STRING, format.safe);
    struct reader reader = {vm, format, 0};
    for (;;) {
        str_append(vm, &out, read_until(&reader, "{}"));
        char brace = accept(&reader, "{}");
        if (!brace)
            return out;
        if (accept(&reader, brace == '{' ? "{" : "}")) {
            str_append(vm, &out, cut(format, reader.at - 1, reader.at));
            continue;
        }
        if (brace == '}')
            fail_format(&reader);
        value v = read_field(&reader, &arguments);
        value spec_text = accept(&reader, ":") ? read_spec_text(&reader, &arguments) : EMPTY_STRING;
        if (!accept(&reader, "}"))
            fail_format(&reader);
        value field = format_brace_field(vm, v, spec_text);
        str_append(vm, &out, format.safe ? edit_escape(vm, field) : field);
    }
}
