/* The filters that take their subject as one thing: a string, a number, or any value to print. */
#include "text/jinja/builtin.h"
#include "text/jinja/edit.h"
#include "text/jinja/operator.h"
#include "text/jinja/print.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static value plain(struct vm *vm, value v)
{
    return str_with_safety(print_str(vm, v), false);
}

static value filter_default(struct vm *vm, const struct call *call)
{
    (void)vm;
    bool lacking =
        value_truth(call->argument[1]) ? !value_truth(call->self) : call->self.kind == KIND_UNDEFINED;
    return lacking ? value_or(call->argument[0], EMPTY_STRING) : call->self;
}

static value filter_attr(struct vm *vm, const struct call *call)
{
    value name = need_string(vm, call->argument[0]);
    return value_or(operator_own_attribute(vm, need_defined(vm, call->self), name),
                    as_kind(name, KIND_UNDEFINED));
}

static value filter_string(struct vm *vm, const struct call *call)
{
    return print_str(vm, call->self);
}

static value filter_safe(struct vm *vm, const struct call *call)
{
    return str_with_safety(print_str(vm, call->self), true);
}

static value filter_escape(struct vm *vm, const struct call *call)
{
    return edit_escape(vm, (call->variant ? plain : print_str)(vm, call->self));
}

static value filter_case(struct vm *vm, const struct call *call)
{
    return edit_case(vm, (call->variant == CASE_WORDS ? plain : print_str)(vm, call->self), call->variant);
}

static value filter_trim(struct vm *vm, const struct call *call)
{
    return edit_strip(vm, print_str(vm, call->self), call->argument[0], SIDE_BOTH);
}

static value filter_center(struct vm *vm, const struct call *call)
{
    return edit_pad(vm, print_str(vm, call->self), integer_or(vm, call->argument[0], 80), str_new(vm, " "),
                    SIDE_BOTH);
}

static value filter_replace(struct vm *vm, const struct call *call)
{
    return edit_replace(vm, plain(vm, call->self), print_str(vm, call->argument[0]),
                        print_str(vm, call->argument[1]), integer_or(vm, call->argument[2], -1));
}

static value filter_format(struct vm *vm, const struct call *call)
{
    value positional = as_kind(call->rest.positional, KIND_TUPLE), keywords = call->rest.keywords;
    if (positional.count && keywords.count)
        vm_fail(vm, "'format' takes positional or keyword arguments, not both");
    return format_percent(vm, print_str(vm, call->self), keywords.count ? keywords : positional);
}

/* An indentation is a string or a number of spaces. */
static value indentation(struct vm *vm, value width)
{
    return width.kind == KIND_STRING ? width : operator_apply(vm, OP_MULTIPLY, str_new(vm, " "), width);
}

static value filter_indent(struct vm *vm, const struct call *call)
{
    value text = need_string(vm, call->self), out = cut(text, 0, 0);
    value indent = indentation(vm, value_or(call->argument[0], integer_value(4)));
    bool first = value_truth(call->argument[1]), blank = value_truth(call->argument[2]);
    str_put(vm, &text, "\n");
    value lines = edit_lines(vm, text, false);
    for (size_t i = 0; i < lines.count; i++) {
        value line = items_of(lines)[i];
        /* A line break stands for the one that it replaces, and so has its mark. */
        if (i)
            str_write(vm, &out, "\n", 1, str_is_literal(text, line.start - text.start - 1));
        if (i ? blank || line.count : first)
            str_append(vm, &out, indent);
        str_append(vm, &out, line);
    }
    return out;
}

static value filter_truncate(struct vm *vm, const struct call *call)
{
    value end = need_string(vm, value_or(call->argument[2], str_new(vm, "...")));
    int64_t length = integer_or(vm, call->argument[0], 255), leeway = integer_or(vm, call->argument[3], 5);
    int64_t end_length = (int64_t)str_length(vm, end);
    if (length < end_length || leeway < 0)
        vm_fail(vm, "'truncate' has too small a length or leeway");
    if ((int64_t)value_length(vm, call->self) - leeway <= length)
        return call->self;
    value s = need_string(vm, call->self);
    s = cut(s, 0, str_offset(vm, s, (size_t)(length - end_length)));
    if (!value_truth(call->argument[1]))
        s = items_of(edit_split(vm, s, str_new(vm, " "), 1, SIDE_RIGHT))[0];
    return operator_apply(vm, OP_ADD, s, end);
}

static value filter_wordcount(struct vm *vm, const struct call *call)
{
    value s = print_str(vm, call->self);
    vm_spend(vm, s.count);
    int64_t count = 0;
    bool in_word = false;
    for (size_t at = 0; at < s.count;) {
        int32_t c = str_next(s, &at);
        bool letter = c == '_' || char_is_alphanumeric(c);
        count += letter && !in_word;
        in_word = letter;
    }
    return integer_value(count);
}

static value filter_tojson(struct vm *vm, const struct call *call)
{
    value indent = call->argument[1], separators = call->argument[2];
    struct json_style style = {
        .indent = is_given(indent) ? indentation(vm, indent) : NONE,
        .item_separator = str_new(vm, is_given(indent) ? "," : ", "),
        .key_separator = str_new(vm, ": "),
        .ascii = value_truth(call->argument[0]),
        .sort_keys = value_truth(call->argument[3]),
    };
    if (is_given(separators)) {
        separators = value_items(vm, separators);
        if (separators.count != 2)
            vm_fail(vm, "'tojson' needs two separators");
        style.item_separator = need_string(vm, items_of(separators)[0]);
        style.key_separator = need_string(vm, items_of(separators)[1]);
    }
    return print_json(vm, call->self, &style);
}

/* A number's text as C reads it: terminated, with no white space around it or underscores inside. NULL if it
 * has a character that C would let pass and Python would not. */
static const char *number_text(struct vm *vm, value s)
{
    s = edit_strip(vm, s, NONE, SIDE_BOTH);
    value text = EMPTY_STRING;
    for (size_t at = 0; at < s.count; at++) {
        char c = str_at(s, at);
        if (c == '\0' || c == '(')
            return NULL;
        if (c != '_' || !str_at_any(s, at - 1, "0123456789") || !str_at_any(s, at + 1, "0123456789"))
            str_write(vm, &text, &c, 1, false);
    }
    str_write(vm, &text, "", 1, false);
    return s.count ? str_bytes(text) : NULL;
}

static bool read_float(struct vm *vm, value v, double *real)
{
    if (is_number(need_defined(vm, v))) {
        *real = need_number(vm, v);
        return true;
    }
    const char *text = v.kind == KIND_STRING ? number_text(vm, v) : NULL;
    if (!text || strpbrk(text, "xX"))
        return false;
    char *end;
    *real = strtod(text, &end);
    return !*end;
}

static bool read_integer(struct vm *vm, value s, int64_t base, int64_t *integer)
{
    const char *text = number_text(vm, s);
    if (!text || base < 2 || base > 36)
        return false;
    bool prefixed = text[0] == '0' && (text[1] | 0x20) == (base == 2 ? 'b' : base == 8 ? 'o' : 0) && text[2];
    char *end;
    errno = 0;
    *integer = strtoll(text + 2 * prefixed, &end, (int)base);
    return !*end && !errno;
}

static value filter_float(struct vm *vm, const struct call *call)
{
    double real;
    return read_float(vm, call->self, &real) ? float_value(real)
                                             : value_or(call->argument[0], float_value(0));
}

static value filter_int(struct vm *vm, const struct call *call)
{
    value v = call->self;
    int64_t integer;
    double real;
    if (is_integer(v))
        return as_kind(v, KIND_INTEGER);
    if (v.kind == KIND_STRING && read_integer(vm, v, integer_or(vm, call->argument[1], 10), &integer))
        return integer_value(integer);
    if (read_float(vm, v, &real) && isfinite(real))
        return operator_truncate(vm, real);
    return value_or(call->argument[0], integer_value(0));
}

static value filter_abs(struct vm *vm, const struct call *call)
{
    int sign = signbit(need_number(vm, call->self)) ? -1 : 1;
    return operator_apply(vm, OP_MULTIPLY, call->self, integer_value(sign));
}

static value filter_round(struct vm *vm, const struct call *call)
{
    double real = need_number(vm, call->self);
    int64_t digits = integer_or(vm, call->argument[0], 0);
    digits = MAX(MIN(digits, 100), -100);
    value method = need_string(vm, value_or(call->argument[1], str_new(vm, "common")));
    if (str_is(method, "ceil") || str_is(method, "floor")) {
        double scale = pow(10, (double)digits);
        return float_value(((str_is(method, "ceil") ? ceil : floor)(real * scale) + 0.0) / scale);
    }
    if (!str_is(method, "common"))
        vm_fail(vm, "'round' has no method '%.*s'", STR_SHOWN(method));
    if (digits < 0) {
        double unit = pow(10, (double)-digits);
        real = nearbyint(real / unit) * unit;
        return is_integer(call->self) ? operator_truncate(vm, real) : float_value(real);
    }
    if (is_integer(call->self))
        return as_kind(call->self, KIND_INTEGER);
    /* Only printing rounds exactly. */
    value text = EMPTY_STRING;
    str_printf(vm, &text, false, "%.*f", (int)digits, real);
    read_float(vm, text, &real);
    return float_value(real);
}

const struct builtin builtin_scalar_filters[] = {
    {"default", "?default_value ?boolean", filter_default, 0},
    {"d", "?default_value ?boolean", filter_default, 0},
    {"attr", "name", filter_attr, 0},
    {"string", "", filter_string, 0},
    {"safe", "", filter_safe, 0},
    {"escape", "", filter_escape, false},
    {"e", "", filter_escape, false},
    {"forceescape", "", filter_escape, true},
    {"lower", "", filter_case, CASE_LOWER},
    {"upper", "", filter_case, CASE_UPPER},
    {"capitalize", "", filter_case, CASE_CAPITAL},
    {"title", "", filter_case, CASE_WORDS},
    {"trim", "?chars", filter_trim, 0},
    {"center", "?width", filter_center, 0},
    {"replace", "old new ?count", filter_replace, 0},
    {"format", "*", filter_format, 0},
    {"indent", "?width ?first ?blank", filter_indent, 0},
    {"truncate", "?length ?killwords ?end ?leeway", filter_truncate, 0},
    {"wordcount", "", filter_wordcount, 0},
    {"tojson", "?ensure_ascii ?indent ?separators ?sort_keys", filter_tojson, 0},
    {"float", "?default", filter_float, 0},
    {"int", "?default ?base", filter_int, 0},
    {"abs", "", filter_abs, 0},
    {"round", "?precision ?method", filter_round, 0},
    {0},
};
