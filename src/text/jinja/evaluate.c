#include "text/jinja/interpret.h"

static value embedding_lookup(struct vm *vm, value scope, value name)
{
    for (; is_given(scope); scope = items_of(scope)[SCOPE_PARENT]) {
        vm_spend(vm, 1);
        const value *found = dict_find(vm, items_of(scope)[NAMESPACE_DICT], name);
        if (found)
            return *found;
    }
    const struct builtin *global = builtin_find(builtin_globals, name);
    return global ? builtin_bind(vm, global, NONE) : as_kind(name, KIND_UNDEFINED);
}

static value evaluate_list(struct vm *vm, value scope, const struct node *item, enum kind kind)
{
    value list = {.kind = kind};
    for (; item; item = item->next)
        list_push(vm, &list, interpret_expression(vm, scope, item));
    return list;
}

static value evaluate_dict(struct vm *vm, value scope, const struct node *item)
{
    value dict = EMPTY_DICT;
    for (; item; item = item->next->next) {
        value key = interpret_expression(vm, scope, item);
        dict_set(vm, &dict, key, interpret_expression(vm, scope, item->next));
    }
    return dict;
}

static void add_keyword(struct vm *vm, struct arguments *arguments, value name, value v)
{
    if (dict_find(vm, arguments->keywords, need_string(vm, name)))
        vm_fail(vm, "the argument '%.*s' is given twice", STR_SHOWN(name));
    dict_set(vm, &arguments->keywords, name, v);
}

static struct arguments evaluate_arguments(struct vm *vm, value scope, const struct node *node)
{
    struct arguments arguments = {EMPTY_LIST, EMPTY_DICT};
    for (; node; node = node->next) {
        value v = interpret_expression(vm, scope, node->type < NODE_KEYWORD ? node : node->subject);
        if (node->type == NODE_KEYWORD)
            add_keyword(vm, &arguments, node->name, v);
        else if (node->type == NODE_SPREAD)
            list_extend(vm, &arguments.positional, value_items(vm, v));
        else if (node->type == NODE_SPREAD_KEYWORDS)
            for (size_t i = 0, count = need_dict(vm, v).count; i < count; i += 2)
                add_keyword(vm, &arguments, items_of(v)[i], items_of(v)[i + 1]);
        else
            list_push(vm, &arguments.positional, v);
    }
    return arguments;
}

value interpret_builtin(struct vm *vm, value scope, const struct node *node, value subject)
{
    if (!node->builtin)
        builtin_unknown(vm, node->type == NODE_FILTER ? "filter" : "test", node->name);
    return builtin_call(vm, node->builtin, subject, evaluate_arguments(vm, scope, node->operands));
}

value interpret_call(struct vm *vm, value scope, const struct node *node, value caller)
{
    value callee = interpret_expression(vm, scope, node->subject);
    struct arguments arguments = evaluate_arguments(vm, scope, node->operands);
    if (is_given(caller))
        add_keyword(vm, &arguments, str_new(vm, special_names[SPECIAL_CALLER]), caller);
    switch (callee.kind) {
    case KIND_MACRO: return interpret_macro(vm, callee, arguments);
    case KIND_LOOP: return interpret_loop_call(vm, callee, arguments);
    case KIND_FUNCTION:
        return builtin_call(vm, items_of(callee)[FUNCTION_BUILTIN].pointer, items_of(callee)[FUNCTION_SELF],
                            arguments);
    default: value_reject(vm, callee, "something to call");
    }
}

static value evaluate_chain(struct vm *vm, value scope, value left, const struct node *link)
{
    for (; link; link = link->next) {
        value right = interpret_expression(vm, scope, link->operands);
        if (!value_truth(operator_apply(vm, link->operation, left, right)))
            return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static value evaluate_slice(struct vm *vm, value scope, value subject, const struct node *first_bound)
{
    const value *bounds = items_of(evaluate_list(vm, scope, first_bound, KIND_LIST));
    return operator_slice(vm, subject, bounds[0], bounds[1], bounds[2]);
}

/* The nodes that start by evaluating their subject. */
static value evaluate_on(struct vm *vm, value scope, const struct node *node, value subject)
{
    switch (node->type) {
    case NODE_ATTRIBUTE: return operator_attribute(vm, subject, node->name);
    case NODE_SLICE: return evaluate_slice(vm, scope, subject, node->operands);
    case NODE_CHAIN: return evaluate_chain(vm, scope, subject, node->operands);
    case NODE_FILTER:
    case NODE_TEST: return interpret_builtin(vm, scope, node, subject);
    case NODE_NOT: return boolean_value(!value_truth(subject));
    case NODE_SIGN: need_number(vm, subject); return operator_apply(vm, OP_MULTIPLY, node->constant, subject);
    default: break;
    }
    bool logic = node->type == NODE_AND || node->type == NODE_OR;
    if (logic && value_truth(subject) == (node->type == NODE_OR))
        return subject;
    value operand = interpret_expression(vm, scope, node->operands);
    if (logic)
        return operand;
    return node->type == NODE_ITEM ? operator_item(vm, subject, operand)
                                   : operator_apply(vm, node->operation, subject, operand);
}

static value evaluate(struct vm *vm, value scope, const struct node *node)
{
    switch (node->type) {
    case NODE_NAME: return embedding_lookup(vm, scope, node->name);
    case NODE_LIST: return evaluate_list(vm, scope, node->operands, KIND_LIST);
    case NODE_TUPLE: return evaluate_list(vm, scope, node->operands, KIND_TUPLE);
    case NODE_DICT: return evaluate_dict(vm, scope, node->operands);
    case NODE_CALL: return interpret_call(vm, scope, node, NONE);
    case NODE_CHOICE:
        node = value_truth(interpret_expression(vm, scope, node->condition)) ? node->subject : node->operands;
        return interpret_expression(vm, scope, node);
    default: return evaluate_on(vm, scope, node, interpret_expression(vm, scope, node->subject));
    }
}

value interpret_expression(struct vm *vm, value scope, const struct node *node)
{
    if (node->type == NODE_CONSTANT)
        return node->constant;
    int outer_line = vm->line;
    vm->line = node->line;
    vm_enter(vm);
    value result = evaluate(vm, scope, node);
    vm->line = outer_line;
    return vm_pin(vm, result);
}
