/* What Jinja's operators, subscripts and dots do to values. */
#pragma once

#include "text/jinja/value.h"

enum operation {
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

/* As templates spell them. */
extern const char *const operator_symbols[OP_NOT_IN + 1];

value operator_apply(struct vm *vm, enum operation operation, value a, value b);

/* Python's int() of a float. */
value operator_truncate(struct vm *vm, double real);

/* `v.name` tries attributes and then items, `v[key]` the other way round. Both give undefined if neither is
 * there, and fail if `v` is undefined itself. */
value operator_attribute(struct vm *vm, value v, value name);
value operator_item(struct vm *vm, value v, value key);

/* Attributes alone. Missing if there is none. */
value operator_own_attribute(struct vm *vm, value v, value name);

/* `v[start:stop:step]` */
value operator_slice(struct vm *vm, value v, value start, value stop, value step);
