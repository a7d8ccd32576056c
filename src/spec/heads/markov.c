/* DSpark adds to each row's logits a term of low rank that depends on the guess before it, and says how
 * likely its own choice is to be accepted. */
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <math.h>
#include <string.h>

enum { RANK_LIMIT = 1 << 14 };

struct work {
    struct operand pair;   /* the row's hidden state, and the embedding of the token before */
    struct operand triple; /* the recurrence's state, that embedding and the hidden state */
    struct operand latent;
    struct rows mixed, confidences, logits;
};

static struct work take_scratch(struct head_pass *p, uint32_t count)
{
    const struct markov_weights *w = &p->design->markov;
    struct pass *pass = &p->pass;
    uint32_t rank = w->output.columns;
    struct work work;
    work.pair = pass_operand(pass, count, pass->config->hidden_size + rank);
    work.triple = pass_operand(pass, count, pass->config->hidden_size + 2 * rank);
    work.latent = pass_operand(pass, count, rank);
    work.mixed = pass_rows(pass, count, w->mixer.rows);
    work.confidences = pass_rows(pass, count, 1);
    work.logits = pass_rows(pass, count, w->output.rows);
    return work;
}

static void measure(struct head_pass *p)
{
    take_scratch(p, PROPOSAL_WIDTH);
}

static bool recur(struct head_pass *p, struct work *work, const struct query *queries)
{
    struct device *device = p->pass.device;
    struct rows latent = work->latent.rows, triple = work->triple.rows;
    uint32_t rank = latent.width, width = p->pass.config->hidden_size;
    head_recall_states(p, rows_columns(triple, 0, rank), queries);
    head_copy(p, rows_columns(triple, rank, rank), latent);
    head_copy(p, rows_columns(triple, 2 * rank, width), work->pair.rows);
    if (!head_project(p, &work->triple, &p->design->markov.mixer, work->mixed))
        return false;
    device->softcap(device, rows_columns(work->mixed, rank, 2 * rank), 1);
    head_copy(p, latent, rows_columns(work->mixed, 2 * rank, rank));

    /* The state moves toward the candidate by as much as the gate is shut. */
    struct rows states = head_states(p, queries, latent.count),
                candidates = rows_columns(work->mixed, rank, rank);
    head_copy(p, states, triple);
    device->add(device, states, candidates, -1);
    device->glu(device, states, rows_columns(work->mixed, 0, rank), states, ACTIVATION_SIGMOID);
    device->add(device, states, candidates, 1);
    return true;
}

static bool gate(struct head_pass *p, struct work *work)
{
    if (!head_project(p, &work->pair, &p->design->markov.mixer, work->mixed))
        return false;
    p->pass.device->glu(p->pass.device, work->latent.rows, work->mixed, work->latent.rows,
                        ACTIVATION_SIGMOID);
    return true;
}

static bool find_confidences(struct head_pass *p, const struct work *work, float *confidences)
{
    const struct matrix *matrix = &p->design->markov.confidence;
    struct operand input = {rows_columns(work->pair.rows, 0, matrix->columns), work->pair.workspace, 0};
    if (!head_project(p, &input, matrix, work->confidences))
        return false;
    pass_read(&p->pass, confidences, work->confidences);
    return true;
}

static bool score(struct head_pass *p, const struct query *queries, uint32_t count)
{
    const struct markov_weights *w = &p->design->markov;
    struct work work = take_scratch(p, count);
    uint32_t width = p->pass.config->hidden_size;
    float confidences[PROPOSAL_WIDTH] = {0};
    if (!head_look_up_queries(p, &w->embedding, queries, work.latent.rows))
        return false;
    head_by_depth(p, rows_columns(work.pair.rows, 0, width), p->round->hidden, queries);
    head_copy(p, rows_columns(work.pair.rows, width, work.latent.rows.width), work.latent.rows);
    if ((w->type == MARKOV_GATED && !gate(p, &work)) ||
        (w->type == MARKOV_RNN && !recur(p, &work, queries)) ||
        (w->confidence.rows && !find_confidences(p, &work, confidences)) ||
        !head_project(p, &work.latent, &w->output, work.logits))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        float confidence = w->confidence.rows ? confidences[i] : NAN;
        if (1 / (1 + expf(-confidence)) < p->design->threshold)
            continue;
        struct rows logits = rows_range(work.logits, i, 1);
        p->pass.device->add(p->pass.device, logits, rows_range(p->round->logits, queries[i].depth, 1), 1);
        head_tell(p, &queries[i], logits, NULL, confidence);
    }
    return true;
}

static void bind_mixer(struct binding *b, uint32_t rank)
{
    struct markov_weights *w = &b->design->markov;
    uint32_t width = b->config->hidden_size;
    const char *type =
        settings_text(binding_settings(b, "markov_head_type"), "markov_head_type", NULL, "vanilla");
    if (strcasecmp(type, "gated") == 0) {
        w->type = MARKOV_GATED;
        w->mixer = binding_matrix(b, "markov_head.gate_proj", rank, width + rank);
    } else if (strcasecmp(type, "rnn") == 0) {
        w->type = MARKOV_RNN;
        w->mixer = binding_matrix(b, "markov_head.joint_proj", 3 * rank, width + 2 * rank);
        b->design->state_width = rank;
    } else if (strcasecmp(type, "vanilla") != 0) {
        settings_unsupported(&b->settings, "the markov_head_type '%.40s'", type);
    }
}

void markov_bind(struct binding *b)
{
    static const struct scorer scorer = {measure, .score = score};
    static const char first[] = "markov_head.markov_w1|markov_w1|markov_head_a";
    static const char confidence[] = "confidence_head.proj|conf_proj|confidence_head";
    struct head_design *design = b->design;
    struct markov_weights *w = &design->markov;
    const struct tensor *tensor = binding_find(b, first);
    uint32_t width = b->config->hidden_size;
    uint32_t rank = binding_count(
        b, "markov_rank", tensor ? (int64_t)MIN(tensor->shape[tensor->rank - 1], RANK_LIMIT) : 0, RANK_LIMIT);
    if (!rank)
        return;
    design->mode = "dspark";
    design->scorer = &scorer;
    w->embedding = binding_table(b, first, rank);
    w->output = binding_matrix(b, "markov_head.markov_w2|markov_w2|markov_head_b", design->vocab_size, rank);
    design->table_bytes += head_matrix_bytes(&w->output);
    bind_mixer(b, rank);
    tensor = binding_find(b, confidence);
    if (tensor)
        w->confidence =
            binding_matrix(b, confidence, 1, tensor->shape[tensor->rank - 1] == width ? width : width + rank);
}
