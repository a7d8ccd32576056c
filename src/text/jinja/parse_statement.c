#include "text/jinja/syntax.h"

static struct node *parse_statements(struct parser *parser);

static void close_tag(struct parser *parser)
{
    if (parser->current.type != LEXEME_CLOSE)
        parse_reject(parser, "the end of the tag");
    parse_advance(parser);
}

/* From the end of a tag to the name of the one that ends or divides its block. */
static struct node *parse_body(struct parser *parser, bool in_loop)
{
    bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    parse_accept(parser, ":");
    close_tag(parser);
    struct node *body = parse_statements(parser);
    parser->in_loop = outer;
    return body;
}

static struct node *parse_target(struct parser *parser)
{
    if (parse_accept(parser, "(")) {
        vm_enter(parser->vm);
        struct node *tuple = parse_tuple(parser, parse_target);
        parse_expect(parser, ")");
        return tuple;
    }
    struct node *variable = parse_node(parser, NODE_NAME);
    variable->name = parse_name(parser);
    if (!parse_accept(parser, "."))
        return variable;
    struct node *attribute = parse_node(parser, NODE_ATTRIBUTE);
    attribute->subject = variable;
    attribute->name = parse_name(parser);
    return attribute;
}

static void parse_if(struct parser *parser, struct node *node)
{
    for (;; node = node->otherwise = parse_node(parser, NODE_IF)) {
        node->condition = parse_tuple(parser, parse_or);
        node->body = parse_body(parser, parser->in_loop);
        if (!parse_accept(parser, "elif"))
            break;
    }
    if (parse_accept(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop);
    parse_expect(parser, "endif");
}

static void parse_for(struct parser *parser, struct node *node)
{
    node->target = parse_tuple(parser, parse_target);
    parse_expect(parser, "in");
    node->subject = parse_tuple(parser, parse_or);
    if (parse_accept(parser, "if"))
        node->condition = parse_expression(parser);
    node->recursive = parse_accept(parser, "recursive");
    node->body = parse_body(parser, true);
    if (parse_accept(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop && !node->recursive);
    parse_expect(parser, "endfor");
}

static void parse_capture(struct parser *parser, struct node *node, struct node **filters, const char *end)
{
    node->type = NODE_CAPTURE;
    while (parse_accept(parser, "|"))
        filters = node_link(filters, parse_filter(parser));
    node->body = parse_body(parser, parser->in_loop);
    parse_expect(parser, end);
}

static void parse_set(struct parser *parser, struct node *node)
{
    node->target = parse_tuple(parser, parse_target);
    if (parse_accept(parser, "="))
        node->subject = parse_tuple(parser, parse_expression);
    else
        parse_capture(parser, node, &node->operands, "endset");
}

static void parse_filter_block(struct parser *parser, struct node *node)
{
    parse_capture(parser, node, node_link(&node->operands, parse_filter(parser)), "endfilter");
}

static void parse_with(struct parser *parser, struct node *node)
{
    for (struct node **tail = &node->operands; parser->current.type != LEXEME_CLOSE;) {
        if (node->operands)
            parse_expect(parser, ",");
        struct node *set = parse_node(parser, NODE_SET);
        set->target = parse_tuple(parser, parse_target);
        parse_expect(parser, "=");
        set->subject = parse_expression(parser);
        tail = node_link(tail, set);
    }
    node->body = parse_body(parser, parser->in_loop);
    parse_expect(parser, "endwith");
}

/* It marks the assistant's text for training. Here it is only a scope. */
static void parse_generation(struct parser *parser, struct node *node)
{
    node->body = parse_body(parser, false);
    parse_expect(parser, "endgeneration");
}

/* Starts after the parenthesis. */
static void parse_parameters(struct parser *parser, struct node *node)
{
    bool defaults = false;
    for (struct node **tail = &node->operands; parse_more(parser, !node->operands, ")");) {
        struct node *parameter = parse_node(parser, NODE_KEYWORD);
        parameter->name = parse_name(parser);
        if (parse_accept(parser, "="))
            parameter->subject = parse_expression(parser);
        else if (defaults)
            vm_fail(parser->vm, "a parameter without a default follows one with a default");
        defaults = parameter->subject != NULL;
        tail = node_link(tail, parameter);
    }
}

static void parse_macro_body(struct parser *parser, struct node *node, const char *end)
{
    unsigned outer = parser->specials;
    parser->specials = 0;
    node->body = parse_body(parser, false);
    node->specials = parser->specials;
    parser->specials |= outer;
    parse_expect(parser, end);
}

static void parse_macro(struct parser *parser, struct node *node)
{
    node->name = parse_name(parser);
    parse_expect(parser, "(");
    parse_parameters(parser, node);
    parse_macro_body(parser, node, "endmacro");
}

static void parse_call_block(struct parser *parser, struct node *node)
{
    node->name = str_new(parser->vm, special_names[SPECIAL_CALLER]);
    if (parse_accept(parser, "("))
        parse_parameters(parser, node);
    node->subject = parse_expression(parser);
    if (node->subject->type != NODE_CALL)
        vm_fail(parser->vm, "'call' needs a call");
    parse_macro_body(parser, node, "endcall");
}

static void parse_print(struct parser *parser, struct node *node)
{
    node->subject = parse_expression(parser);
}

static void parse_jump(struct parser *parser, struct node *node)
{
    if (!parser->in_loop)
        vm_fail(parser->vm, "'%s' is outside a loop", node->type == NODE_BREAK ? "break" : "continue");
}

static struct node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        enum node_type type;
        void (*parse)(struct parser *parser, struct node *node);
    } tags[] = {
        {"if", NODE_IF, parse_if},
        {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},
        {"macro", NODE_MACRO, parse_macro},
        {"call", NODE_CALL_BLOCK, parse_call_block},
        {"filter", NODE_CAPTURE, parse_filter_block},
        {"with", NODE_WITH, parse_with},
        {"generation", NODE_WITH, parse_generation},
        {"print", NODE_PRINT, parse_print},
        {"break", NODE_BREAK, parse_jump},
        {"continue", NODE_CONTINUE, parse_jump},
    };
    value name = parse_name(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (str_is(name, tags[i].name)) {
            struct node *node = parse_node(parser, tags[i].type);
            tags[i].parse(parser, node);
            return node;
        }
    }
    vm_fail(parser->vm, "the tag '%.*s' is not supported", STR_SHOWN(name));
}

static bool is_at_block_end(const struct parser *parser)
{
    return parse_is_at(parser, "elif") || parse_is_at(parser, "else") ||
           (parser->current.type == LEXEME_NAME && str_has_at(parser->current.spelling, 0, "end"));
}

/* Returns NULL at the end of the template or of a block. */
static struct node *parse_statement(struct parser *parser)
{
    if (parser->current.type == LEXEME_END)
        return NULL;
    struct lexeme first = parse_advance(parser);
    if (first.type == LEXEME_STATEMENT && is_at_block_end(parser))
        return NULL;
    struct node *node = first.type == LEXEME_STATEMENT ? parse_tag(parser) : parse_node(parser, NODE_PRINT);
    node->line = first.line;
    if (first.type == LEXEME_DATA) {
        node->subject = parse_node(parser, NODE_CONSTANT);
        node->subject->constant = first.constant;
        return node;
    }
    if (first.type == LEXEME_PRINT)
        node->subject = parse_tuple(parser, parse_expression);
    close_tag(parser);
    return node;
}

static struct node *parse_statements(struct parser *parser)
{
    vm_enter(parser->vm);
    struct node *first = NULL, **tail = &first;
    for (struct node *node; (node = parse_statement(parser));)
        tail = node_link(tail, node);
    return first;
}

const struct node *parse_template(struct vm *vm, const char *source, size_t length)
{
    struct parser parser = {.vm = vm, .lexer = lexer_start(vm, source, length)};
    parse_advance(&parser);
    const struct node *first = parse_statements(&parser);
    if (parser.current.type != LEXEME_END)
        vm_fail(vm, "'%.*s' is outside its block", STR_SHOWN(parser.current.spelling));
    return first;
}
