/* What can follow `is`. */
#include "text/jinja/builtin.h"
#include "text/jinja/operator.h"
#include "text/jinja/print.h"

#define ONLY(kind) (1 << (kind))
#define KINDS(first, last) (ONLY((last) + 1) - ONLY(first))

static value test_kind(struct vm *vm, const struct call *call)
{
    (void)vm;
    return boolean_value(ONLY(call->self.kind) & call->variant);
}

static value test_boolean(struct vm *vm, const struct call *call)
{
    (void)vm;
    return boolean_value(call->self.kind == KIND_BOOLEAN && call->self.integer == call->variant);
}

static value test_escaped(struct vm *vm, const struct call *call)
{
    (void)vm;
    return boolean_value(call->self.kind == KIND_STRING && call->self.safe);
}

static value test_operator(struct vm *vm, const struct call *call)
{
    return operator_apply(vm, call->variant, call->self, call->argument[0]);
}

static value test_remainder(struct vm *vm, const struct call *call)
{
    value remainder =
        operator_apply(vm, OP_MODULO, call->self, value_or(call->argument[0], integer_value(2)));
    return boolean_value(value_equal(vm, remainder, integer_value(call->variant)));
}

static value test_sameas(struct vm *vm, const struct call *call)
{
    value a = call->self, b = call->argument[0];
    if (a.kind != b.kind)
        return boolean_value(false);
    if (a.kind < KIND_UNDEFINED)
        return boolean_value(value_equal(vm, a, b));
    return boolean_value(a.block == b.block && a.start == b.start && a.count == b.count);
}

static value test_case(struct vm *vm, const struct call *call)
{
    value method = str_new(vm, call->variant ? "isupper" : "islower");
    return builtin_call(vm, builtin_find(builtin_string_methods, method), print_str(vm, call->self),
                        call->rest);
}

static value test_known(struct vm *vm, const struct call *call)
{
    (void)vm;
    value name = call->self;
    return boolean_value(name.kind == KIND_STRING && (call->variant ? builtin_test : builtin_filter)(name));
}

/* Jinja's undefined can be iterated, indexed and called, if only to fail, and so passes those tests. */
const struct builtin builtin_tests[] = {
    {"defined", "", test_kind, ~ONLY(KIND_UNDEFINED)},
    {"undefined", "", test_kind, ONLY(KIND_UNDEFINED)},
    {"none", "", test_kind, ONLY(KIND_NONE)},
    {"boolean", "", test_kind, ONLY(KIND_BOOLEAN)},
    {"integer", "", test_kind, ONLY(KIND_INTEGER)},
    {"float", "", test_kind, ONLY(KIND_FLOAT)},
    {"number", "", test_kind, KINDS(KIND_BOOLEAN, KIND_FLOAT)},
    {"string", "", test_kind, ONLY(KIND_STRING)},
    {"mapping", "", test_kind, ONLY(KIND_DICT)},
    {"sequence", "", test_kind, KINDS(KIND_UNDEFINED, KIND_RANGE) | ONLY(KIND_DICT)},
    {"iterable", "", test_kind, KINDS(KIND_UNDEFINED, KIND_GENERATOR) | ONLY(KIND_LOOP)},
    {"callable", "", test_kind, KINDS(KIND_LOOP, KIND_FUNCTION) | ONLY(KIND_UNDEFINED)},
    {"true", "", test_boolean, true},
    {"false", "", test_boolean, false},
    {"escaped", "", test_escaped, 0},
    {"even", "", test_remainder, 0},
    {"odd", "", test_remainder, 1},
    {"divisibleby", "num", test_remainder, 0},
    {"sameas", "other", test_sameas, 0},
    {"lower", "", test_case, false},
    {"upper", "", test_case, true},
    {"filter", "", test_known, false},
    {"test", "", test_known, true},
    {"in", "seq", test_operator, OP_IN},
    {"==", "other", test_operator, OP_EQUAL},
    {"eq", "other", test_operator, OP_EQUAL},
    {"equalto", "other", test_operator, OP_EQUAL},
    {"!=", "other", test_operator, OP_NOT_EQUAL},
    {"ne", "other", test_operator, OP_NOT_EQUAL},
    {"<", "other", test_operator, OP_LESS},
    {"lt", "other", test_operator, OP_LESS},
    {"lessthan", "other", test_operator, OP_LESS},
    {"<=", "other", test_operator, OP_LESS_EQUAL},
    {"le", "other", test_operator, OP_LESS_EQUAL},
    {">", "other", test_operator, OP_GREATER},
    {"gt", "other", test_operator, OP_GREATER},
    {"greaterthan", "other", test_operator, OP_GREATER},
    {">=", "other", test_operator, OP_GREATER_EQUAL},
    {"ge", "other", test_operator, OP_GREATER_EQUAL},
    {0},
};
