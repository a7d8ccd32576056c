#include "text/jinja/interpret.h"
#include "text/jinja/print.h"

value interpret_begin_capture(struct vm *vm)
{
    value outer = vm_pin(vm, vm->output);
    vm->output = EMPTY_STRING;
    return outer;
}

value interpret_end_capture(struct vm *vm, value outer)
{
    value captured = vm_pin(vm, vm->output);
    vm->output = outer;
    return captured;
}

static void emit(struct vm *vm, value v)
{
    str_append(vm, &vm->output, print_str(vm, v));
}

static void unpack(struct vm *vm, value scope, const struct node *first, value items)
{
    size_t count = 0;
    for (const struct node *target = first; target; target = target->next)
        count++;
    if (count != items.count)
        vm_fail(vm, "cannot unpack %u values into %zu names", items.count, count);
    vm_enter(vm);
    for (size_t i = 0; first; first = first->next)
        interpret_assign(vm, scope, first, items_of(items)[i++]);
}

void interpret_assign(struct vm *vm, value scope, const struct node *target, value v)
{
    if (target->type == NODE_TUPLE) {
        unpack(vm, scope, target->operands, value_items(vm, v));
    } else if (target->type == NODE_ATTRIBUTE) {
        value owner = interpret_expression(vm, scope, target->subject);
        if (owner.kind != KIND_NAMESPACE)
            value_reject(vm, owner, "a namespace");
        builtin_namespace_set(vm, owner, target->name, v);
    } else {
        scope_set(vm, scope, target->name, v);
    }
}

static value without(struct vm *vm, value dict, const value *item)
{
    size_t key = (size_t)(item - items_of(dict)) - 1;
    value rest = EMPTY_DICT;
    list_extend(vm, &rest, cut(dict, 0, key));
    list_extend(vm, &rest, cut(dict, key + 2, dict.count));
    return rest;
}

/* Removes the keyword argument and returns it. Missing if there is none. */
static value take_keyword(struct vm *vm, struct arguments *arguments, value name)
{
    const value *found = dict_find(vm, arguments->keywords, name);
    if (!found)
        return (value){0};
    arguments->keywords = without(vm, arguments->keywords, found);
    return *found;
}

static void bind_specials(struct vm *vm, value scope, const struct node *macro, struct arguments rest)
{
    if (macro->specials & 1 << SPECIAL_CALLER) {
        value name = str_new(vm, special_names[SPECIAL_CALLER]), caller = take_keyword(vm, &rest, name);
        if (!dict_find(vm, items_of(scope)[NAMESPACE_DICT], name))
            scope_set(vm, scope, name, is_given(caller) ? caller : as_kind(name, KIND_UNDEFINED));
    }
    for (enum special special = SPECIAL_VARARGS; special <= SPECIAL_KWARGS; special++) {
        value extra = special == SPECIAL_KWARGS ? rest.keywords : as_kind(rest.positional, KIND_TUPLE);
        value name = macro->specials & 1 << special ? str_new(vm, special_names[special]) : NONE;
        if (is_given(name) && !dict_find(vm, items_of(scope)[NAMESPACE_DICT], name))
            scope_set(vm, scope, name, extra);
        else if (extra.count && special == SPECIAL_KWARGS)
            vm_fail(vm, "the macro '%.*s' takes no argument '%.*s'", STR_SHOWN(macro->name),
                    STR_SHOWN(items_of(extra)[0]));
        else if (extra.count)
            vm_fail(vm, "the macro '%.*s' is given too many arguments", STR_SHOWN(macro->name));
    }
}

static void bind_parameters(struct vm *vm, value scope, const struct node *macro, struct arguments arguments)
{
    value absent = EMPTY_LIST;
    for (const struct node *parameter = macro->operands; parameter; parameter = parameter->next) {
        value *positional = &arguments.positional, v;
        if (positional->count) {
            v = items_of(*positional)[0];
            *positional = cut(*positional, 1, positional->count);
        } else {
            v = take_keyword(vm, &arguments, parameter->name);
        }
        if (v.kind == KIND_MISSING && parameter->subject)
            list_push(vm, &absent, pointer_value(parameter));
        scope_set(vm, scope, parameter->name,
                  v.kind == KIND_MISSING ? as_kind(parameter->name, KIND_UNDEFINED) : v);
    }
    bind_specials(vm, scope, macro, arguments);

    /* Defaults come last, since they may use the other parameters. */
    for (size_t i = 0; i < absent.count; i++) {
        const struct node *parameter = items_of(absent)[i].pointer;
        scope_set(vm, scope, parameter->name, interpret_expression(vm, scope, parameter->subject));
    }
}

value interpret_macro(struct vm *vm, value macro, struct arguments arguments)
{
    const struct node *node = items_of(macro)[MACRO_NODE].pointer;
    value scope = scope_new(vm, items_of(macro)[MACRO_SCOPE]);
    bind_parameters(vm, scope, node, arguments);
    value outer = interpret_begin_capture(vm);
    interpret_statements(vm, scope, node->body);
    return interpret_end_capture(vm, outer);
}

static enum flow execute_if(struct vm *vm, value scope, const struct node *node)
{
    bool holds = value_truth(interpret_expression(vm, scope, node->condition));
    return interpret_statements(vm, scope, holds ? node->body : node->otherwise);
}

static enum flow execute_capture(struct vm *vm, value scope, const struct node *node)
{
    value inner = scope_new(vm, scope), outer = interpret_begin_capture(vm);
    enum flow flow = interpret_statements(vm, inner, node->body);
    value result = interpret_end_capture(vm, outer);
    if (flow != FLOW_ON)
        return flow;
    for (const struct node *filter = node->operands; filter; filter = filter->next)
        result = vm_pin(vm, interpret_builtin(vm, inner, filter, result));
    if (node->target)
        interpret_assign(vm, scope, node->target, result);
    else
        emit(vm, result);
    return FLOW_ON;
}

static enum flow execute_with(struct vm *vm, value scope, const struct node *node)
{
    value inner = scope_new(vm, scope);
    for (const struct node *set = node->operands; set; set = set->next)
        interpret_assign(vm, inner, set->target, interpret_expression(vm, scope, set->subject));
    return interpret_statements(vm, inner, node->body);
}

static value macro_new(struct vm *vm, value scope, const struct node *node)
{
    return LIST_OF(vm, KIND_MACRO, pointer_value(node), scope);
}

static enum flow execute(struct vm *vm, value scope, const struct node *node)
{
    switch (node->type) {
    case NODE_IF: return execute_if(vm, scope, node);
    case NODE_FOR: return interpret_loop(vm, scope, node, interpret_expression(vm, scope, node->subject), 0);
    case NODE_CAPTURE: return execute_capture(vm, scope, node);
    case NODE_WITH: return execute_with(vm, scope, node);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET:
        interpret_assign(vm, scope, node->target, interpret_expression(vm, scope, node->subject));
        break;
    case NODE_MACRO: scope_set(vm, scope, node->name, macro_new(vm, scope, node)); break;
    case NODE_CALL_BLOCK:
        emit(vm, interpret_call(vm, scope, node->subject, macro_new(vm, scope, node)));
        break;
    default: emit(vm, interpret_expression(vm, scope, node->subject));
    }
    return FLOW_ON;
}

enum flow interpret_statements(struct vm *vm, value scope, const struct node *first)
{
    int outer_line = vm->line;
    size_t pin_count = vm->pins.count;
    enum flow flow = FLOW_ON;
    vm_enter(vm);
    for (const struct node *node = first; node && flow == FLOW_ON; node = node->next) {
        vm->line = node->line;
        vm_spend(vm, 1);
        flow = execute(vm, scope, node);
        vm_unpin(vm, pin_count);
    }
    vm->line = outer_line;
    return flow;
}

static void collect_names(struct vm *vm, const struct node *node, value *names);

static void collect_all_names(struct vm *vm, const struct node *first, value *names)
{
    vm_enter(vm);
    for (; first; first = first->next)
        collect_names(vm, first, names);
}

/* Adds the names that a node mentions outside any inner scope, as keys of *names. */
static void collect_names(struct vm *vm, const struct node *node, value *names)
{
    if (node->type == NODE_NAME)
        dict_set(vm, names, node->name, NONE);
    collect_all_names(vm, node->subject, names);
    if (node->type != NODE_FOR)
        collect_all_names(vm, node->target, names);
    const struct node *parts[] = {node->operands, node->condition, node->body, node->otherwise};
    for (size_t i = 0; node->type <= NODE_IF && i < COUNT_OF(parts); i++)
        collect_all_names(vm, parts[i], names);
}

/* Jinja resolves names as it compiles. When the top level's first mention of a name is an unconditional
 * `set`, the name never means the caller's variable, not even in a loop or macro that runs earlier. */
static void hide_assigned_variables(struct vm *vm, value scope, const struct node *first)
{
    value mentioned = EMPTY_DICT;
    for (const struct node *node = first; node; node = node->next) {
        vm->line = node->line;
        const struct node *target = node->type == NODE_FOR ? NULL : node->target;
        if (target && target->type == NODE_NAME) {
            collect_all_names(vm, node->subject, &mentioned);
            if (!dict_find(vm, mentioned, target->name))
                scope_set(vm, scope, target->name, as_kind(target->name, KIND_UNDEFINED));
        }
        collect_names(vm, node, &mentioned);
    }
}

void interpret_template(struct vm *vm, const struct node *first, value variables)
{
    value scope = scope_new(vm, LIST_OF(vm, KIND_NAMESPACE, variables, NONE));
    hide_assigned_variables(vm, scope, first);
    interpret_statements(vm, scope, first);
}
