/* Filters, tests, methods and global functions. Each is a row in a table, and all are called alike. */
#pragma once

#include "text/jinja/str.h"

struct jinja_args {
    value positional, keywords; /* a list and a dict */
};

enum { PARAMETER_LIMIT = 4 };

struct jinja_call {
    value self;                      /* the filter's or test's subject, or the method's object */
    value argument[PARAMETER_LIMIT]; /* in parameter order; MISSING if not given */
    struct jinja_args rest;          /* every argument, unbound, for parameters of "*" */
    int variant;
};

typedef value builtin_function(struct vm *vm, const struct jinja_call *call);

struct builtin {
    const char *name;
    const char *parameters; /* as in "old new ?count", where ? means optional; or "*" for any */
    builtin_function *run;  /* NULL if it is not supported */
    int variant;            /* tells apart the rows that share a function */
};

/* Tables end with a row of zeros. */
extern const struct builtin builtin_globals[], builtin_tests[], builtin_filters[];

/* Returns NULL for an unknown name. */
const struct builtin *builtin_find(const struct builtin *table, value name);
_Noreturn void builtin_unknown(struct vm *vm, const char *category, value name);

/* The fields of the KIND_FUNCTION record that builtin_bind makes. */
enum { FUNCTION_BUILTIN, FUNCTION_SELF };
value builtin_bind(struct vm *vm, const struct builtin *builtin, value self);

/* Returns the method bound to `self`, or MISSING. */
value builtin_method(struct vm *vm, value self, value name);

value builtin_call(struct vm *vm, const struct builtin *builtin, value self, struct jinja_args arguments);

/* String methods that are also filters or tests. They take str() of their subject. */
builtin_function method_case, method_is_case, method_strip;

void builtin_namespace_set(struct vm *vm, value namespace, value name, value v);

/* These give the default of an optional argument. */
static inline value value_or(value argument, value fallback)
{
    return argument.kind == KIND_MISSING ? fallback : argument;
}

static inline int64_t integer_or(struct vm *vm, value argument, int64_t fallback)
{
    return is_given(argument) ? need_integer(vm, argument) : fallback;
}
