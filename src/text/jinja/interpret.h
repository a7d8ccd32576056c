/* Walks the syntax tree: expressions in evaluate.c, statements in execute.c, for loops in loop.c. */
#pragma once

#include "text/jinja/syntax.h"

/* A scope is a namespace with a parent, which is none for the outermost. */
enum { SCOPE_PARENT = NAMESPACE_DICT + 1 };

/* A macro is its definition and the scope that it was defined in. */
enum { MACRO_NODE, MACRO_SCOPE };

static inline value scope_new(struct vm *vm, value parent)
{
    return LIST_OF(vm, KIND_NAMESPACE, EMPTY_DICT, parent);
}

static inline void scope_set(struct vm *vm, value scope, value name, value v)
{
    dict_set(vm, &items_of(scope)[NAMESPACE_DICT], name, v);
}

/* Runs a whole template into vm->output. */
void interpret_template(struct vm *vm, const struct node *first, value variables);

value interpret_expression(struct vm *vm, value scope, const struct node *node);

/* Applies a NODE_FILTER or NODE_TEST to a subject. */
value interpret_builtin(struct vm *vm, value scope, const struct node *node, value subject);

/* Evaluates a NODE_CALL, passing it a call block's macro if one is given. */
value interpret_call(struct vm *vm, value scope, const struct node *node, value caller);

enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };
enum flow interpret_statements(struct vm *vm, value scope, const struct node *first);

void interpret_assign(struct vm *vm, value scope, const struct node *target, value v);
value interpret_macro(struct vm *vm, value macro, struct arguments arguments);

/* What is written between these two is returned by the second, which takes what the first returned. */
value interpret_begin_capture(struct vm *vm);
value interpret_end_capture(struct vm *vm, value outer);

enum flow interpret_loop(struct vm *vm, value scope, const struct node *node, value subject, int64_t depth);

/* `loop(items)` in a recursive loop, and `loop.name`, which is missing if there is no such thing. */
value interpret_loop_call(struct vm *vm, value loop, struct arguments arguments);
value interpret_loop_attribute(struct vm *vm, value loop, value name);
