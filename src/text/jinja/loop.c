/* The for statement and its `loop` variable. */
#include "text/jinja/interpret.h"

enum {
    LOOP_NODE,
    LOOP_SCOPE,    /* the one around the loop */
    LOOP_ITEMS,    /* those that passed the condition so far */
    LOOP_UNTESTED, /* the rest */
    LOOP_INDEX,
    LOOP_DEPTH,
    LOOP_CHANGED, /* the last arguments of loop.changed */
};

/* Whether there is an item at an index. Conditions run as late as they can, since they may read a namespace
 * that the body writes. */
static bool has_item(struct vm *vm, value loop, int64_t index)
{
    value *field = items_of(loop);
    const struct node *node = field[LOOP_NODE].pointer;
    size_t pin_count = vm->pins.count;
    while (index >= field[LOOP_ITEMS].count && field[LOOP_UNTESTED].count) {
        value untested = field[LOOP_UNTESTED], item = vm_pin(vm, items_of(untested)[0]);
        field[LOOP_UNTESTED] = cut(untested, 1, untested.count);
        value scope = scope_new(vm, field[LOOP_SCOPE]);
        interpret_assign(vm, scope, node->target, item);
        if (value_truth(interpret_expression(vm, scope, node->condition)))
            list_push(vm, &field[LOOP_ITEMS], item);
        vm_unpin(vm, pin_count);
    }
    return index >= 0 && index < field[LOOP_ITEMS].count;
}

enum flow interpret_loop(struct vm *vm, value scope, const struct node *node, value subject, int64_t depth)
{
    value items = value_items(vm, subject), name = str_new(vm, "loop"), inner = scope_new(vm, scope);
    value loop = LIST_OF(vm, KIND_LOOP, pointer_value(node), scope, node->condition ? EMPTY_LIST : items,
                         node->condition ? items : EMPTY_LIST, integer_value(0), integer_value(depth), NONE);
    value *field = items_of(loop), *variables = &items_of(inner)[NAMESPACE_DICT];
    scope_set(vm, inner, name, loop);
    size_t pin_count = vm->pins.count;

    /* As in Jinja, the else block runs unless some turn reaches the end of the body. */
    bool completed = false;
    enum flow flow = FLOW_ON;
    for (int64_t index = 0; flow != FLOW_BREAK && has_item(vm, loop, index); index++) {
        field[LOOP_INDEX].integer = index;
        /* Each turn starts with `loop` alone in its scope. */
        variables->count = variables->block->used = 2;
        items_of(*variables)[1] = loop;
        interpret_assign(vm, inner, node->target, items_of(field[LOOP_ITEMS])[index]);
        flow = interpret_statements(vm, inner, node->body);
        completed |= flow == FLOW_ON;
        vm_unpin(vm, pin_count);
    }
    if (completed || !node->otherwise)
        return FLOW_ON;
    return interpret_statements(vm, scope_new(vm, scope), node->otherwise);
}

value interpret_loop_call(struct vm *vm, value loop, struct arguments arguments)
{
    const value *field = items_of(loop);
    const struct node *node = field[LOOP_NODE].pointer;
    if (!node->recursive || arguments.positional.count != 1)
        vm_fail(vm, "only a recursive loop can be called, and with one argument");
    value outer = interpret_begin_capture(vm);
    interpret_loop(vm, field[LOOP_SCOPE], node, items_of(arguments.positional)[0],
                   field[LOOP_DEPTH].integer + 1);
    return interpret_end_capture(vm, outer);
}

static value loop_cycle(struct vm *vm, const struct call *call)
{
    value items = call->rest.positional;
    if (!items.count)
        vm_fail(vm, "'cycle' needs items");
    return items_of(items)[items_of(call->self)[LOOP_INDEX].integer % items.count];
}

static value loop_changed(struct vm *vm, const struct call *call)
{
    value *last = &items_of(call->self)[LOOP_CHANGED];
    bool changed = !value_equal(vm, *last, call->rest.positional);
    *last = call->rest.positional;
    return boolean_value(changed);
}

/* has_item on behalf of an attribute. A filter may be reading that, and filters do not pin what they hold. */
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
        return integer_value(index + str_is(name, "index"));
    if (str_is(name, "first"))
        return boolean_value(index == 0);
    if (str_is(name, "last"))
        return boolean_value(!look_ahead(vm, loop, index + 1));
    if (str_is(name, "previtem") || str_is(name, "nextitem")) {
        index += str_is(name, "nextitem") ? 1 : -1;
        return look_ahead(vm, loop, index) ? items_of(field[LOOP_ITEMS])[index] : (value){0};
    }
    if (str_is(name, "length") || str_is(name, "revindex") || str_is(name, "revindex0")) {
        look_ahead(vm, loop, INT64_MAX);
        int64_t length = field[LOOP_ITEMS].count;
        return integer_value(str_is(name, "length") ? length : length - index - str_is(name, "revindex0"));
    }
    if (str_is(name, "depth0") || str_is(name, "depth"))
        return integer_value(field[LOOP_DEPTH].integer + str_is(name, "depth"));
    const struct builtin *method = builtin_find(methods, name);
    return method ? builtin_bind(vm, method, loop) : (value){0};
}
