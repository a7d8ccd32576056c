/* DSpine. After each layer a row is read as a code for the token that it leans to, and sends the next row a
 * message made from that. For each guess, the last message is sent again with the code of the token that
 * really came before, and the row's best few tokens are scored again. */
#include "base/file.h"
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <math.h>

#define BRIDGE "selected_prefix_bridge."

enum { CODE_LIMIT = 1 << 14, SHORTLIST_LIMIT = 256 };

/* Only keeps a row of zeros finite. */
static const float EPSILON = 1e-12F;

struct work {
    struct operand codes, messages;
    struct rows gates, sums, states, updates;
    struct listing listing;
};

static struct work take_scratch(struct head_pass *p, uint32_t count)
{
    const struct matrix *gate = &p->design->bridge.gate;
    struct pass *pass = &p->pass;
    struct work work;
    work.codes = pass_operand(pass, count, gate->columns);
    work.messages = pass_operand(pass, count, gate->rows);
    work.gates = pass_rows(pass, count, gate->rows);
    work.sums = pass_rows(pass, count, gate->rows);
    work.states = pass_rows(pass, count, pass->config->hidden_size);
    work.updates = pass_rows(pass, count, pass->config->hidden_size);
    work.listing = head_take_listing(p, pass->config->hidden_size);
    return work;
}

static void measure(struct head_pass *p)
{
    take_scratch(p, HEAD_ROWS);
}

/* Each state gets a message from the code of the same number, in proportion to its size. */
static bool send(struct head_pass *p, const struct work *work, uint32_t layer, struct rows states,
                 struct rows gates, const float *sizes)
{
    const struct bridge_weights *w = &p->design->bridge;
    struct device *device = p->pass.device;
    struct operand codes = head_narrow(work->codes, states.count),
                   messages = head_narrow(work->messages, states.count);
    struct rows sums = rows_range(work->sums, 0, states.count);
    struct projection inputs[] = {{&w->predecessor_gate, sums}, {&w->message, messages.rows}};
    if (!project(&p->pass, &codes, inputs, COUNT_OF(inputs)))
        return false;
    device->add(device, sums, gates, 1);
    device->glu(device, messages.rows, sums, messages.rows, ACTIVATION_SIGMOID);
    if (!head_project(p, &messages, &w->writes[layer], rows_range(work->updates, 0, states.count)))
        return false;
    for (uint32_t i = 0; i < states.count; i++)
        device->add(device, rows_range(states, i, 1), rows_range(work->updates, i, 1), sizes[i]);
    return true;
}

static void find_sizes(struct head_pass *p, struct rows states)
{
    float *row = p->round->row;
    for (uint32_t i = 0; i < states.count; i++) {
        double sum = 0;
        pass_read(&p->pass, row, rows_range(states, i, 1));
        for (uint32_t column = 0; column < states.width; column++)
            sum += (double)row[column] * row[column];
        p->round->sizes[i] = (float)sqrt(sum / states.width);
    }
}

/* A row's notes are its state before the latest message, and then its own share of that message's gate. */
static bool after_layer(struct head_pass *p, uint32_t layer)
{
    const struct bridge_weights *w = &p->design->bridge;
    struct pass *pass = &p->pass;
    struct device *device = pass->device;
    const struct scratch before = pass->device_scratch;
    struct work work = take_scratch(p, pass->count);
    struct rows anchor = rows_range(work.codes.rows, 0, 1), notes = p->round->notes;
    struct rows states = rows_range(pass->hidden, 1, pass->count - 1),
                gates = rows_range(work.gates, 1, states.count);
    if (!head_project(p, &(struct operand){pass->hidden, pass->normed.workspace, 0}, &w->reads[layer],
                      work.codes.rows))
        return false;
    device->rms_norm(device, work.codes.rows, work.codes.rows, NULL, EPSILON);
    if (!head_look_up(p, &w->codes, &p->draft->nodes[ROOT].token, anchor))
        return false;
    device->scale(device, anchor, sqrtf((float)anchor.width));
    if (!head_project(p, &work.codes, &w->gate, work.gates))
        return false;
    find_sizes(p, states);
    head_copy(p, rows_columns(notes, 0, states.width), states);
    head_copy(p, rows_columns(notes, states.width, gates.width), gates);
    pass->device_scratch = before;
    return send(p, &work, layer, states, gates, p->round->sizes);
}

static bool list_candidates(struct head_pass *p)
{
    struct round *round = p->round;
    uint32_t count = p->design->shortlist;
    for (uint32_t row = 0; row < round->logits.count; row++)
        head_find_best(p, rows_range(round->logits, row, 1), round->shortlists + row * count, count);
    return true;
}

static bool score(struct head_pass *p, const struct query *queries, uint32_t count)
{
    struct pass *pass = &p->pass;
    struct work work = take_scratch(p, count);
    float sizes[PROPOSAL_WIDTH] = {0};
    for (uint32_t i = 0; i < count; i++)
        sizes[i] = p->round->sizes[queries[i].depth];
    head_by_depth(p, work.states, p->round->notes, queries);
    head_by_depth(p, work.gates, rows_columns(p->round->notes, work.states.width, work.gates.width), queries);
    if (!head_look_up_queries(p, &p->design->bridge.codes, queries, work.codes.rows))
        return false;
    pass->device->scale(pass->device, work.codes.rows, sqrtf((float)work.codes.rows.width));
    if (!send(p, &work, pass->config->layer_count - 1, work.states, work.gates, sizes))
        return false;
    pass_rms_norm(pass, work.states, work.states, pass->layout->final_norm);
    for (uint32_t i = 0; i < count; i++) {
        const sl_token *tokens = p->round->shortlists + queries[i].depth * p->design->shortlist;
        if (!head_score_listed(p, work.listing, NULL, tokens, rows_range(work.states, i, 1)))
            return false;
        head_tell(p, &queries[i], work.listing.scores, tokens, NAN);
    }
    return true;
}

static void check_options(struct binding *b)
{
    static const char *const unknown[] = {"selected_prefix_terminal", "selected_prefix_feature_reliability",
                                          "selected_prefix_feature_next_token_rows"};
    static const char layers[] = "selected_prefix_feature_layers";
    for (size_t i = 0; i < COUNT_OF(unknown); i++)
        settings_refuse(binding_settings(b, unknown[i]), unknown[i], NULL);
    binding_expect(b, "selected_prefix_decode_mode", "serial");
    binding_expect(b, "selected_prefix_feature_write_mode", "independent");
    json_object *list = settings_find(binding_settings(b, layers), layers, NULL);
    if (!binding_flag(b, "selected_prefix_feature_writes", true) ||
        (list && json_length(list) != b->config->layer_count))
        settings_unsupported(&b->settings, "a code bridge that skips layers");
    if (b->design->shift != 1)
        settings_unsupported(&b->settings, "a code bridge with sample_from_anchor");
}

static void check_versions(struct binding *b)
{
    static const char *const names[] = {BRIDGE "independent_write_version",
                                        BRIDGE "terminal_disabled_version", "draft_block_causal_version",
                                        "last_write_refine_version"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const struct tensor *tensor = binding_find(b, names[i]) ? binding_integers(b, names[i], 1) : NULL;
        const struct catalog_file *file = tensor ? &b->design->view.files[tensor->file] : NULL;
        int64_t version = 1;
        if (file &&
            !file_read_at(file->fd, file->path, tensor->offset, &version, sizeof version, b->binder.error))
            b->binder.failed = true;
        if (version != 1)
            settings_unsupported(binding_settings(b, NULL), "the %s %lld", names[i], (long long)version);
    }
}

/* Published heads have a last projection, which is switched off by being zero. */
static void check_terminal(struct binding *b, uint32_t code_size, uint32_t rank)
{
    const struct tensor *tensor = binding_find(b, BRIDGE "out");
    if (!bind_check(&b->binder, tensor, 1, code_size, rank))
        return;
    tensor = catalog_find(&b->design->view, tensor->name);
    float row[CODE_LIMIT];
    for (uint32_t i = 0; i < code_size && binding_read_row(b, &b->design->view, tensor, i, row); i++)
        for (uint32_t column = 0; column < rank; column++)
            if (row[column] != 0)
                settings_unsupported(&b->settings, "a %s that is not zero", tensor->name);
}

/* Points the settings at an object in them, if it is there. */
static bool open_object(struct binding *b, const char *key)
{
    json_object *object = settings_find(binding_settings(b, key), key, NULL);
    if (object)
        b->settings.object = object;
    return object;
}

void bridge_bind(struct binding *b)
{
    static const struct scorer scorer = {measure, after_layer, list_candidates, score};
    struct head_design *design = b->design;
    struct bridge_weights *w = &design->bridge;
    struct settings *s = &b->settings;
    if (!open_object(b, "selected_prefix_code_bridge"))
        return;
    uint32_t size = settings_count(s, "code_size", NULL, REQUIRED),
             rank = settings_count(s, "rank", NULL, REQUIRED);
    if (!open_object(b, "selected_prefix_last_write_refine"))
        open_object(b, "code_bridge_second_pass");
    design->shortlist = settings_count(s, "head_topk", NULL, REQUIRED);
    if (MAX(size, rank) > CODE_LIMIT || design->shortlist > MIN(SHORTLIST_LIMIT, design->vocab_size))
        settings_unsupported(s, "a code bridge of this size");
    check_options(b);
    check_versions(b);
    check_terminal(b, size, rank);

    uint32_t width = b->config->hidden_size, layers = b->config->layer_count;
    design->scorer = &scorer;
    design->note_width = width + rank;
    w->codes = binding_table(b, BRIDGE "codebook", size);
    if (layers > 1)
        binding_stack(b, BRIDGE "early_read_weights", layers - 1, size, width, w->reads);
    w->reads[layers - 1] = binding_matrix(b, BRIDGE "read_weight", size, width);
    binding_stack(b, BRIDGE "feature_write_weights", layers, width, rank, w->writes);
    w->gate = binding_matrix(b, BRIDGE "gate", rank, size);
    w->predecessor_gate = binding_matrix(b, BRIDGE "predecessor_gate", rank, size);
    w->message = binding_matrix(b, BRIDGE "prev", rank, size);

    /* Where the target's output is streamed, the rows for a shortlist are read like those of its embedding.
     */
    if (!design->layout->output.rows && !binding_failed(b))
        weight_index_allow_rows(&b->target->weight_index, tensor_rows(design->output, 0, 1));
}
