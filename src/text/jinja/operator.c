#include "text/jinja/operator.h"

#include "text/jinja/ast.h"
#include "text/jinja/print.h"

#include <math.h>

const char *const operator_symbols[OP_NOT_IN + 1] = {
    "or", "and", "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in",
};

static _Noreturn void fail_overflow(struct vm *vm)
{
    vm_fail(vm, "arithmetic beyond 64 bits is not supported");
}

value operator_truncate(struct vm *vm, double real)
{
    if (!(fabs(real) < 0x1p63))
        fail_overflow(vm);
    return integer_value((int64_t)real);
}

/* Returns true on overflow, as the compiler's checked operations do. */
static bool power_overflow(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result))
            return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base))
            return true;
    }
    return false;
}

/* Python's division rounds toward minus infinity, so a remainder has the divisor's sign. */
static value integer_arithmetic(struct vm *vm, enum binary_op operation, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflow;
    switch (operation) {
    case OP_ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case OP_SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case OP_MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case OP_POWER: overflow = power_overflow(a, b, &result); break;
    default:
        overflow = a == INT64_MIN && b == -1;
        if (!overflow) {
            bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
            result = operation == OP_MODULO ? a % b + (rounded_up ? b : 0) : a / b - (rounded_up ? 1 : 0);
        }
    }
    if (overflow)
        fail_overflow(vm);
    return integer_value(result);
}

static double float_arithmetic(struct vm *vm, enum binary_op operation, double a, double b)
{
    switch (operation) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            vm_fail(vm, "a power has no finite real value");
        return pow(a, b);
    default: break;
    }
    vm_spend(vm, 32); /* fmod's time grows with the difference between the exponents */
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (operation == OP_MODULO)
        return rounded_up ? remainder + b : copysign(remainder, b);
    return copysign(round((a - remainder) / b) - (rounded_up ? 1 : 0), a / b);
}

static value arithmetic(struct vm *vm, enum binary_op operation, value a, value b)
{
    if (operation >= OP_DIVIDE && operation <= OP_MODULO && !value_truth(b))
        vm_fail(vm, "division by zero");
    if (is_integer(a) && is_integer(b) && operation != OP_DIVIDE && !(operation == OP_POWER && b.integer < 0))
        return integer_arithmetic(vm, operation, need_integer(vm, a), need_integer(vm, b));
    return float_value(float_arithmetic(vm, operation, need_number(vm, a), need_number(vm, b)));
}

static bool is_sequence(value v)
{
    return v.kind == KIND_STRING || v.kind == KIND_LIST || v.kind == KIND_TUPLE;
}

static value concatenate(struct vm *vm, value a, value b)
{
    if (a.kind != KIND_STRING) {
        a.group = false;
        list_extend(vm, &a, b);
        return a;
    }
    if (a.safe || b.safe) {
        a = str_escape_html(vm, a);
        b = str_escape_html(vm, b);
    }
    str_append(vm, &a, b);
    return a;
}

static value repeat(struct vm *vm, value v, int64_t times)
{
    value out = {.kind = v.kind, .safe = v.safe};
    if (v.kind == KIND_STRING)
        str_repeat(vm, &out, v, times);
    else
        for (; v.count && times > 0; times--)
            list_extend(vm, &out, v);
    return out;
}

value operator_apply(struct vm *vm, enum binary_op operation, value a, value b)
{
    switch (operation) {
    case OP_EQUAL: return boolean_value(value_equal(vm, a, b));
    case OP_NOT_EQUAL: return boolean_value(!value_equal(vm, a, b));
    case OP_LESS: return boolean_value(value_order(vm, a, b) == ORDER_LESS);
    case OP_LESS_EQUAL: return boolean_value(value_order(vm, a, b) & (ORDER_LESS | ORDER_SAME));
    case OP_GREATER: return boolean_value(value_order(vm, a, b) == ORDER_MORE);
    case OP_GREATER_EQUAL: return boolean_value(value_order(vm, a, b) & (ORDER_MORE | ORDER_SAME));
    case OP_IN: return boolean_value(value_contains(vm, b, a));
    case OP_NOT_IN: return boolean_value(!value_contains(vm, b, a));
    case OP_CONCATENATE:
        a = str_with_safety(print_str(vm, a), false);
        str_append(vm, &a, print_str(vm, b));
        return a;
    default: break;
    }
    if (is_number(a) && is_number(b))
        return arithmetic(vm, operation, a, b);
    if (operation == OP_ADD && a.kind == b.kind && is_sequence(a))
        return concatenate(vm, a, b);
    if (operation == OP_MULTIPLY && is_sequence(a) && is_integer(b))
        return repeat(vm, a, need_integer(vm, b));
    if (operation == OP_MULTIPLY && is_integer(a) && is_sequence(b))
        return repeat(vm, b, need_integer(vm, a));
    if (operation == OP_MODULO && a.kind == KIND_STRING)
        return print_percent_format(vm, a, b);
    need_defined(vm, a);
    need_defined(vm, b);
    vm_fail(vm, "cannot apply %s to %s and %s", operator_symbols[operation], value_type(a), value_type(b));
}

static value get_item(struct vm *vm, value v, value key)
{
    if (v.kind == KIND_DICT) {
        const value *item = dict_find(vm, v, key);
        return item ? *item : MISSING;
    }
    if (!is_indexable(v) || !is_integer(key) || key.huge)
        return MISSING;
    int64_t index = key.integer < 0 ? key.integer + (int64_t)value_length(vm, v) : key.integer;
    size_t at = v.kind == KIND_STRING ? str_offset(vm, v, (size_t)index) : (size_t)index, end = at;
    if (at >= v.count)
        return MISSING;
    if (v.kind != KIND_STRING)
        return items_of(v)[at];
    str_next(v, &end);
    return cut(v, at, end);
}

value operator_own_attribute(struct vm *vm, value v, value name)
{
    if (v.kind == KIND_NAMESPACE)
        return get_item(vm, items_of(v)[NAMESPACE_DICT], name);
    if (v.kind == KIND_LOOP)
        return interpret_loop_attribute(vm, v, name);
    if (v.kind == KIND_CYCLER && str_is(name, "current"))
        return get_item(vm, items_of(v)[CYCLER_ITEMS], items_of(v)[CYCLER_POSITION]);
    if (v.group && (str_is(name, "grouper") || str_is(name, "list")))
        return items_of(v)[str_is(name, "grouper") ? 0 : 1];
    return builtin_method(vm, v, name);
}

value operator_attribute(struct vm *vm, value v, value name)
{
    value found = operator_own_attribute(vm, need_defined(vm, v), name);
    return value_or(found.kind == KIND_MISSING ? get_item(vm, v, name) : found,
                    as_kind(name, KIND_UNDEFINED));
}

value operator_item(struct vm *vm, value v, value key)
{
    value found = get_item(vm, need_defined(vm, v), key);
    if (found.kind == KIND_MISSING && key.kind == KIND_STRING)
        return value_or(operator_own_attribute(vm, v, key), as_kind(key, KIND_UNDEFINED));
    return value_or(found, UNDEFINED);
}

static int64_t slice_bound(struct vm *vm, value bound, int64_t length, bool backward, int64_t absent)
{
    if (!is_given(bound))
        return absent;
    int64_t index = need_integer(vm, bound);
    int64_t lowest = backward ? -1 : 0;
    return index < 0 ? MAX(index + length, lowest) : MIN(index, length + lowest);
}

value operator_slice(struct vm *vm, value v, value start, value stop, value step)
{
    if (!is_indexable(v))
        value_reject(vm, v, "a string or a list");
    int64_t stride = integer_or(vm, step, 1);
    if (!stride)
        vm_fail(vm, "a slice's step is zero");
    stride = MAX(MIN(stride, INT32_MAX), -INT32_MAX);
    bool backward = stride < 0, text = v.kind == KIND_STRING;
    int64_t length = (int64_t)value_length(vm, v);
    int64_t from = slice_bound(vm, start, length, backward, backward ? length - 1 : 0);
    int64_t to = slice_bound(vm, stop, length, backward, backward ? -1 : length);
    if (stride == 1) {
        to = MAX(from, to);
        return text ? cut(v, str_offset(vm, v, from), str_offset(vm, v, to)) : cut(v, from, to);
    }
    value items = value_items(vm, v), out = {.kind = v.kind, .safe = v.safe};
    for (int64_t i = from; backward ? i > to : i < to; i += stride)
        if (text)
            str_append(vm, &out, items_of(items)[i]);
        else
            list_push(vm, &out, items_of(items)[i]);
    return out;
}
