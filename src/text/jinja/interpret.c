/* A tree-walking interpreter for the syntax tree. */
#include "text/jinja/ast.h"

#include "text/jinja/print.h"

/* A scope is a namespace record with a second field, its parent. The outermost scope's parent is none. */
enum { SCOPE_PARENT = NAMESPACE_DICT + 1 };

/* A macro is a closure: its definition, and the scope that it was defined in. */
enum { MACRO_NODE, MACRO_SCOPE };

enum control_flow { FLOW_NORMAL, FLOW_BREAK, FLOW_CONTINUE };

static value evaluate(struct vm *vm, value scope, const struct ast_node *node);
static enum control_flow execute(struct vm *vm, value scope, const struct ast_node *first);
static value call_macro(struct vm *vm, value macro, struct jinja_args arguments);
static value call_loop(struct vm *vm, value loop, struct jinja_args arguments);

static value scope_new(struct vm *vm, value parent)
{
    return LIST_OF(vm, KIND_NAMESPACE, EMPTY_DICT, parent);
}

static void scope_set(struct vm *vm, value scope, value name, value v)
{
    dict_set(vm, &items_of(scope)[NAMESPACE_DICT], name, v);
}

static value scope_lookup(struct vm *vm, value scope, value name)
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

/* ---- Expressions ---- */

static value evaluate_list(struct vm *vm, value scope, const struct ast_node *item, enum value_kind kind)
{
    value list = {.kind = kind};
    for (; item; item = item->next)
        list_push(vm, &list, evaluate(vm, scope, item));
    return list;
}

static value evaluate_dict(struct vm *vm, value scope, const struct ast_node *item)
{
    value dict = EMPTY_DICT;
    for (; item; item = item->next->next) {
        value key = evaluate(vm, scope, item);
        dict_set(vm, &dict, key, evaluate(vm, scope, item->next));
    }
    return dict;
}

static void add_keyword(struct vm *vm, struct jinja_args *arguments, value name, value v)
{
    if (dict_find(vm, arguments->keywords, need_string(vm, name)))
        vm_fail(vm, "the argument '%.*s' is given twice", STR_SHOWN(name));
    dict_set(vm, &arguments->keywords, name, v);
}

static struct jinja_args evaluate_arguments(struct vm *vm, value scope, const struct ast_node *node)
{
    struct jinja_args arguments = {EMPTY_LIST, EMPTY_DICT};
    for (; node; node = node->next) {
        value v = evaluate(vm, scope, node->type < NODE_KEYWORD ? node : node->subject);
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

/* Applies a NODE_FILTER or NODE_TEST to a subject. */
static value apply_builtin(struct vm *vm, value scope, const struct ast_node *node, value subject)
{
    if (!node->builtin)
        builtin_unknown(vm, node->type == NODE_FILTER ? "filter" : "test", node->name);
    return builtin_call(vm, node->builtin, subject, evaluate_arguments(vm, scope, node->operands));
}

/* Evaluates a NODE_CALL. In a call block, `caller` is the block's body as a macro; otherwise it is none. */
static value evaluate_call(struct vm *vm, value scope, const struct ast_node *node, value caller)
{
    value callee = evaluate(vm, scope, node->subject);
    struct jinja_args arguments = evaluate_arguments(vm, scope, node->operands);
    if (is_given(caller))
        add_keyword(vm, &arguments, str_new(vm, special_names[SPECIAL_CALLER]), caller);
    switch (callee.kind) {
    case KIND_MACRO: return call_macro(vm, callee, arguments);
    case KIND_LOOP: return call_loop(vm, callee, arguments);
    case KIND_FUNCTION:
        return builtin_call(vm, items_of(callee)[FUNCTION_BUILTIN].pointer, items_of(callee)[FUNCTION_SELF],
                            arguments);
    default: value_reject(vm, callee, "something to call");
    }
}

static value evaluate_binary(struct vm *vm, value scope, const struct ast_node *node, value left)
{
    if (node->operation == OP_OR || node->operation == OP_AND)
        return value_truth(left) == (node->operation == OP_OR) ? left : evaluate(vm, scope, node->operands);
    for (;; node = node->condition) {
        value right = evaluate(vm, scope, node->operands);
        value result = operator_apply(vm, node->operation, left, right);
        if (!node->condition || !value_truth(result))
            return result;
        left = right;
    }
}

static value evaluate_slice(struct vm *vm, value scope, value subject, const struct ast_node *first_bound)
{
    const value *bounds = items_of(evaluate_list(vm, scope, first_bound, KIND_LIST));
    return operator_slice(vm, subject, bounds[0], bounds[1], bounds[2]);
}

static value evaluate_node(struct vm *vm, value scope, const struct ast_node *node)
{
    if (node->type == NODE_CALL)
        return evaluate_call(vm, scope, node, NONE);
    value subject = node->subject ? evaluate(vm, scope, node->subject) : NONE;
    switch (node->type) {
    case NODE_NAME: return scope_lookup(vm, scope, node->name);
    case NODE_LIST: return evaluate_list(vm, scope, node->operands, KIND_LIST);
    case NODE_TUPLE: return evaluate_list(vm, scope, node->operands, KIND_TUPLE);
    case NODE_DICT: return evaluate_dict(vm, scope, node->operands);
    case NODE_ATTRIBUTE: return operator_attribute(vm, subject, node->name);
    case NODE_ITEM: return operator_item(vm, subject, evaluate(vm, scope, node->operands));
    case NODE_SLICE: return evaluate_slice(vm, scope, subject, node->operands);
    case NODE_FILTER:
    case NODE_TEST: return apply_builtin(vm, scope, node, subject);
    case NODE_NOT: return boolean_value(!value_truth(subject));
    case NODE_SIGN:
        need_number(vm, subject); /* or `-"a"` would repeat the string */
        return operator_apply(vm, OP_MULTIPLY, node->constant, subject);
    case NODE_CONDITIONAL: return evaluate(vm, scope, value_truth(subject) ? node->body : node->otherwise);
    default: return evaluate_binary(vm, scope, node, subject);
    }
}

/* The result is pinned until the current statement ends. */
static value evaluate(struct vm *vm, value scope, const struct ast_node *node)
{
    if (node->type == NODE_CONSTANT)
        return node->constant;
    int outer_line = vm->line;
    vm->line = node->line;
    vm_enter(vm);
    value result = evaluate_node(vm, scope, node);
    vm->line = outer_line;
    return vm_pin(vm, result);
}

/* ---- Output, assignment and macros ---- */

/* Redirects the output. Pass the result to end_capture, which returns what was written in between. */
static value begin_capture(struct vm *vm)
{
    value outer = vm_pin(vm, vm->output);
    vm->output = EMPTY_STRING;
    return outer;
}

static value end_capture(struct vm *vm, value outer)
{
    value captured = vm_pin(vm, vm->output);
    vm->output = outer;
    return captured;
}

static void emit(struct vm *vm, value v)
{
    str_append(vm, &vm->output, print_str(vm, v));
}

static void assign(struct vm *vm, value scope, const struct ast_node *target, value v)
{
    if (target->type == NODE_TUPLE) {
        value items = value_items(vm, v);
        size_t count = 0;
        for (const struct ast_node *part = target->operands; part; part = part->next)
            count++;
        if (count != items.count)
            vm_fail(vm, "cannot unpack %u values into %zu names", items.count, count);
        vm_enter(vm);
        for (const struct ast_node *part = target->operands; part; part = part->next)
            assign(vm, scope, part, list_shift(&items));
    } else if (target->type == NODE_ATTRIBUTE) {
        value owner = evaluate(vm, scope, target->subject);
        if (owner.kind != KIND_NAMESPACE)
            value_reject(vm, owner, "a namespace");
        builtin_namespace_set(vm, owner, target->name, v);
    } else {
        scope_set(vm, scope, target->name, v);
    }
}

/* Removes a keyword argument and returns its value, or MISSING. The dict may be shared, so it is copied. */
static value take_keyword(struct vm *vm, struct jinja_args *arguments, value name)
{
    value keywords = arguments->keywords;
    const value *found = dict_find(vm, keywords, name);
    if (!found)
        return MISSING;
    size_t key = (size_t)(found - items_of(keywords)) - 1;
    arguments->keywords = EMPTY_DICT;
    list_extend(vm, &arguments->keywords, cut(keywords, 0, key));
    list_extend(vm, &arguments->keywords, cut(keywords, key + 2, keywords.count));
    return *found;
}

/* Binds `caller`, `varargs` or `kwargs`, if the macro mentions it and has no parameter of that name. */
static bool bind_special(struct vm *vm, value scope, const struct ast_node *macro, enum macro_special special,
                         value v)
{
    if (!(macro->specials & 1u << special))
        return false;
    value name = str_new(vm, special_names[special]);
    if (dict_find(vm, items_of(scope)[NAMESPACE_DICT], name))
        return false;
    scope_set(vm, scope, name, is_given(v) ? v : as_kind(name, KIND_UNDEFINED));
    return true;
}

static void bind_specials(struct vm *vm, value scope, const struct ast_node *macro, struct jinja_args rest)
{
    if (macro->specials & 1u << SPECIAL_CALLER) {
        value caller = take_keyword(vm, &rest, str_new(vm, special_names[SPECIAL_CALLER]));
        bind_special(vm, scope, macro, SPECIAL_CALLER, caller);
    }
    value varargs = as_kind(rest.positional, KIND_TUPLE);
    if (!bind_special(vm, scope, macro, SPECIAL_VARARGS, varargs) && varargs.count)
        vm_fail(vm, "the macro '%.*s' is given too many arguments", STR_SHOWN(macro->name));
    if (!bind_special(vm, scope, macro, SPECIAL_KWARGS, rest.keywords) && rest.keywords.count)
        vm_fail(vm, "the macro '%.*s' takes no argument '%.*s'", STR_SHOWN(macro->name),
                STR_SHOWN(items_of(rest.keywords)[0]));
}

static void bind_parameters(struct vm *vm, value scope, const struct ast_node *macro,
                            struct jinja_args arguments)
{
    value absent = EMPTY_LIST;
    for (const struct ast_node *parameter = macro->operands; parameter; parameter = parameter->next) {
        value v = arguments.positional.count ? list_shift(&arguments.positional)
                                             : take_keyword(vm, &arguments, parameter->name);
        if (v.kind == KIND_MISSING && parameter->subject)
            list_push(vm, &absent, pointer_value(parameter));
        scope_set(vm, scope, parameter->name, value_or(v, as_kind(parameter->name, KIND_UNDEFINED)));
    }
    bind_specials(vm, scope, macro, arguments);

    /* Defaults come last, since they may use the other parameters. */
    for (size_t i = 0; i < absent.count; i++) {
        const struct ast_node *parameter = items_of(absent)[i].pointer;
        scope_set(vm, scope, parameter->name, evaluate(vm, scope, parameter->subject));
    }
}

static value call_macro(struct vm *vm, value macro, struct jinja_args arguments)
{
    const struct ast_node *node = items_of(macro)[MACRO_NODE].pointer;
    value scope = scope_new(vm, items_of(macro)[MACRO_SCOPE]);
    bind_parameters(vm, scope, node, arguments);
    value outer = begin_capture(vm);
    execute(vm, scope, node->body);
    return end_capture(vm, outer);
}

/* ---- For loops ---- */

/* The fields of the `loop` record. */
enum {
    LOOP_NODE,
    LOOP_SCOPE,    /* the scope around the loop */
    LOOP_ITEMS,    /* the items that have passed the loop's `if` so far */
    LOOP_UNTESTED, /* the items still to be tested */
    LOOP_INDEX,
    LOOP_DEPTH,
    LOOP_CHANGED, /* the last arguments of loop.changed */
};

/* Whether the loop has an item at an index. The loop's `if` is tested as late as possible, as in Jinja,
 * because it may read a namespace that the body writes. */
static bool has_item(struct vm *vm, value loop, int64_t index)
{
    value *field = items_of(loop);
    const struct ast_node *node = field[LOOP_NODE].pointer;
    size_t pin_count = vm->pins.count;
    while (index >= field[LOOP_ITEMS].count && field[LOOP_UNTESTED].count) {
        value item = vm_pin(vm, list_shift(&field[LOOP_UNTESTED]));
        value scope = scope_new(vm, field[LOOP_SCOPE]);
        assign(vm, scope, node->target, item);
        if (value_truth(evaluate(vm, scope, node->condition)))
            list_push(vm, &field[LOOP_ITEMS], item);
        vm_unpin(vm, pin_count);
    }
    return index >= 0 && index < field[LOOP_ITEMS].count;
}

static enum control_flow execute_for(struct vm *vm, value scope, const struct ast_node *node, value subject,
                                     int64_t depth)
{
    value items = value_items(vm, subject), name = str_new(vm, "loop"), inner = scope_new(vm, scope);
    value loop =
        LIST_OF(vm, KIND_LOOP, [LOOP_NODE] = pointer_value(node), [LOOP_SCOPE] = scope,
                [LOOP_ITEMS] = node->condition ? EMPTY_LIST : items,
                [LOOP_UNTESTED] = node->condition ? items : EMPTY_LIST, [LOOP_INDEX] = integer_value(0),
                [LOOP_DEPTH] = integer_value(depth), [LOOP_CHANGED] = NONE);
    value *field = items_of(loop), *variables = &items_of(inner)[NAMESPACE_DICT];
    scope_set(vm, inner, name, loop);
    size_t pin_count = vm->pins.count;

    /* As in Jinja, the else block runs unless some iteration reaches the end of the body. */
    bool completed = false;
    enum control_flow flow = FLOW_NORMAL;
    for (int64_t index = 0; flow != FLOW_BREAK && has_item(vm, loop, index); index++) {
        field[LOOP_INDEX].integer = index;
        /* Each iteration starts with only `loop` in its scope, so keep just the dict's first pair. */
        variables->count = variables->block->used = 2;
        items_of(*variables)[1] = loop;
        assign(vm, inner, node->target, items_of(field[LOOP_ITEMS])[index]);
        flow = execute(vm, inner, node->body);
        completed |= flow == FLOW_NORMAL;
        vm_unpin(vm, pin_count);
    }
    if (completed || !node->otherwise)
        return FLOW_NORMAL;
    return execute(vm, scope_new(vm, scope), node->otherwise);
}

/* `loop(items)` in a recursive loop. */
static value call_loop(struct vm *vm, value loop, struct jinja_args arguments)
{
    const value *field = items_of(loop);
    const struct ast_node *node = field[LOOP_NODE].pointer;
    if (!node->recursive || arguments.positional.count != 1)
        vm_fail(vm, "only a recursive loop can be called, and with one argument");
    value outer = begin_capture(vm);
    execute_for(vm, field[LOOP_SCOPE], node, items_of(arguments.positional)[0],
                field[LOOP_DEPTH].integer + 1);
    return end_capture(vm, outer);
}

static value loop_cycle(struct vm *vm, const struct jinja_call *call)
{
    value items = call->rest.positional;
    if (!items.count)
        vm_fail(vm, "'cycle' needs items");
    return items_of(items)[items_of(call->self)[LOOP_INDEX].integer % items.count];
}

static value loop_changed(struct vm *vm, const struct jinja_call *call)
{
    value *last = &items_of(call->self)[LOOP_CHANGED];
    bool changed = !value_equal(vm, *last, call->rest.positional);
    *last = call->rest.positional;
    return boolean_value(changed);
}

/* Calls has_item with the collector paused. A filter may be reading the attribute, and filters do not pin
 * their intermediate values. */
static bool look_ahead(struct vm *vm, value loop, int64_t index)
{
    vm->collection_paused++;
    bool found = has_item(vm, loop, index);
    vm->collection_paused--;
    return found;
}

value interpret_loop_attribute(struct vm *vm, value loop, value name)
{
    static const struct builtin methods[] = {
        {"cycle", "*", loop_cycle, 0}, {"changed", "*", loop_changed, 0}, {0}};
    const value *field = items_of(loop);
    int64_t index = field[LOOP_INDEX].integer;
    if (str_is(name, "index0") || str_is(name, "index"))
        return integer_value(str_is(name, "index0") ? index : index + 1);
    if (str_is(name, "first"))
        return boolean_value(index == 0);
    if (str_is(name, "last"))
        return boolean_value(!look_ahead(vm, loop, index + 1));
    if (str_is(name, "previtem") || str_is(name, "nextitem")) {
        index += str_is(name, "nextitem") ? 1 : -1;
        return look_ahead(vm, loop, index) ? items_of(field[LOOP_ITEMS])[index] : MISSING;
    }
    if (str_is(name, "length") || str_is(name, "revindex") || str_is(name, "revindex0")) {
        look_ahead(vm, loop, INT64_MAX);
        int64_t length = field[LOOP_ITEMS].count;
        int64_t revindex = str_is(name, "revindex0") ? length - index - 1 : length - index;
        return integer_value(str_is(name, "length") ? length : revindex);
    }
    if (str_is(name, "depth0") || str_is(name, "depth"))
        return integer_value(field[LOOP_DEPTH].integer + (str_is(name, "depth0") ? 0 : 1));
    const struct builtin *method = builtin_find(methods, name);
    return method ? builtin_bind(vm, method, loop) : MISSING;
}

/* ---- Statements ---- */

static enum control_flow execute_if(struct vm *vm, value scope, const struct ast_node *node)
{
    bool holds = value_truth(evaluate(vm, scope, node->condition));
    return execute(vm, scope, holds ? node->body : node->otherwise);
}

static enum control_flow execute_capture(struct vm *vm, value scope, const struct ast_node *node)
{
    value inner = scope_new(vm, scope), outer = begin_capture(vm);
    enum control_flow flow = execute(vm, inner, node->body);
    value result = end_capture(vm, outer);
    if (flow != FLOW_NORMAL)
        return flow;
    for (const struct ast_node *filter = node->operands; filter; filter = filter->next)
        result = vm_pin(vm, apply_builtin(vm, inner, filter, result));
    if (node->target)
        assign(vm, scope, node->target, result);
    else
        emit(vm, result);
    return FLOW_NORMAL;
}

static enum control_flow execute_with(struct vm *vm, value scope, const struct ast_node *node)
{
    value inner = scope_new(vm, scope);
    for (const struct ast_node *set = node->operands; set; set = set->next)
        assign(vm, inner, set->target, evaluate(vm, scope, set->subject));
    return execute(vm, inner, node->body);
}

static value macro_new(struct vm *vm, value scope, const struct ast_node *node)
{
    return LIST_OF(vm, KIND_MACRO, pointer_value(node), scope);
}

static enum control_flow execute_node(struct vm *vm, value scope, const struct ast_node *node)
{
    switch (node->type) {
    case NODE_IF: return execute_if(vm, scope, node);
    case NODE_FOR: return execute_for(vm, scope, node, evaluate(vm, scope, node->subject), 0);
    case NODE_CAPTURE: return execute_capture(vm, scope, node);
    case NODE_WITH: return execute_with(vm, scope, node);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET: assign(vm, scope, node->target, evaluate(vm, scope, node->subject)); break;
    case NODE_MACRO: scope_set(vm, scope, node->name, macro_new(vm, scope, node)); break;
    case NODE_CALL_BLOCK:
        emit(vm, evaluate_call(vm, scope, node->subject, macro_new(vm, scope, node)));
        break;
    default: emit(vm, evaluate(vm, scope, node->subject));
    }
    return FLOW_NORMAL;
}

static enum control_flow execute(struct vm *vm, value scope, const struct ast_node *first)
{
    int outer_line = vm->line;
    size_t pin_count = vm->pins.count;
    enum control_flow flow = FLOW_NORMAL;
    vm_enter(vm);
    for (const struct ast_node *node = first; node && flow == FLOW_NORMAL; node = node->next) {
        vm->line = node->line;
        vm_spend(vm, 1);
        flow = execute_node(vm, scope, node);
        vm_unpin(vm, pin_count);
    }
    vm->line = outer_line;
    return flow;
}

/* ---- The top level ---- */

/* Adds, as keys of *names, the names that the nodes from `node` up to `end` mention outside inner scopes. */
static void collect_names(struct vm *vm, const struct ast_node *node, const struct ast_node *end,
                          value *names)
{
    vm_enter(vm);
    for (; node != end; node = node->next) {
        if (node->type == NODE_NAME)
            dict_set(vm, names, node->name, NONE);
        collect_names(vm, node->subject, NULL, names);
        if (node->type != NODE_FOR)
            collect_names(vm, node->target, NULL, names);
        const struct ast_node *parts[] = {node->operands, node->condition, node->body, node->otherwise};
        for (size_t i = 0; node->type <= NODE_IF && i < COUNT_OF(parts); i++)
            collect_names(vm, parts[i], NULL, names);
    }
}

/* Jinja resolves names at compile time. If the top level first mentions a name in an unconditional `set`,
 * that name never refers to the variable passed in, even in a loop or macro that runs earlier. */
static void hide_assigned_variables(struct vm *vm, value scope, const struct ast_node *first)
{
    value mentioned = EMPTY_DICT;
    for (const struct ast_node *node = first; node; node = node->next) {
        vm->line = node->line;
        const struct ast_node *target = node->type == NODE_FOR ? NULL : node->target;
        if (target && target->type == NODE_NAME) {
            collect_names(vm, node->subject, NULL, &mentioned);
            if (!dict_find(vm, mentioned, target->name))
                scope_set(vm, scope, target->name, as_kind(target->name, KIND_UNDEFINED));
        }
        collect_names(vm, node, node->next, &mentioned);
    }
}

void interpret_template(struct vm *vm, const struct ast_node *first, value variables)
{
    value scope = scope_new(vm, LIST_OF(vm, KIND_NAMESPACE, variables, NONE));
    hide_assigned_variables(vm, scope, first);
    execute(vm, scope, first);
}
