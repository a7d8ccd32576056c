/* Jinja's operators, subscripts and attribute access, with Python's semantics. */
#pragma once

#include "text/jinja/value.h"

enum binary_op {
    OP_OR, /* `or` and `and` may skip their right side, so the interpreter applies them itself */
    OP_AND,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCATENATE,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
};

/* The operators as templates write them. */
extern const char *const operator_symbols[OP_NOT_IN + 1];

value operator_apply(struct vm *vm, enum binary_op operation, value a, value b);

/* Python's int() of a float. */
value operator_truncate(struct vm *vm, double real);

/* `v.name` tries attributes and then items, and `v[key]` tries items first. Both return undefined if nothing
 * is found, and fail if `v` itself is undefined. */
value operator_attribute(struct vm *vm, value v, value name);
value operator_item(struct vm *vm, value v, value key);

/* Python's getattr, which does not try items. Returns MISSING if there is no such attribute. */
value operator_own_attribute(struct vm *vm, value v, value name);

/* `v[start:stop:step]` */
value operator_slice(struct vm *vm, value v, value start, value stop, value step);
