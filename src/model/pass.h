/* The state of one forward pass, and the operations that blocks are written in: scratch, norms and
 * projections. They enqueue work on the device, and wait for nothing but weights that are still on disk. */
#pragma once

#include "model/forward.h"

/* Rows that are consecutive in the pass and form a chain in one sequence. A prefill chunk is one run, and a
 * draft tree has one for each branch. Attention and recurrences work run by run. */
struct run {
    struct sequence *sequence;
    uint32_t row, count;   /* in the pass */
    int32_t first, parent; /* its first row and that row's parent, among the sequence's tentative rows */
    int32_t working_after; /* the row whose recurrent state is in sequence->working when this run starts */
    uint32_t *tree_slots;  /* the KV slots of its tentative path; NULL if each row's slot is its position */
};

struct runs ARRAY_OF(struct run);

/* Adds the rows to their sequences as tentative rows, and groups them into runs. A sequence's runs are listed
 * next to each other, so that attention reads its pages once for all. */
bool runs_add(struct runs *runs, const struct row *rows, uint32_t count, sl_error *error);
/* Takes the rows out of their sequences again. It also works after runs_add has failed. */
void runs_undo(const struct runs *runs);
void runs_free(struct runs *runs);

static inline uint32_t run_position(const struct run *run)
{
    return run->sequence->tentative.items[run->first].position;
}

/* The next spilled page that a pass has to request. */
struct kv_stream_cursor {
    bool started;
    uint32_t layer, run; /* the run is its sequence's first */
    size_t page;         /* counted from the table's first_page */
};

struct pass {
    const struct model_layout *layout;
    const struct model_config *config; /* the whole model's; a block's own sizes are in layer->config */
    struct model *model;               /* NULL while the pass is only measured */
    struct device *device;
    sl_error *error;
    struct scratch device_scratch, host_scratch;

    uint32_t count; /* of rows */
    const struct run *runs;
    uint32_t run_count;
    struct rows hidden;                   /* [rows, streams * hidden_size]: the residual streams */
    struct matmul_input normed;           /* [rows, hidden_size]: a block's input */
    struct rows update;                   /* [rows, hidden_size]: a block's output */
    struct rows rope_cos_sin[ROPE_LIMIT]; /* [rows, rope.dims] for each of the layout's RoPEs */
    struct rows per_layer_inputs;         /* [rows, layers, per_layer_embed_size] */
    struct rows stream_weights;       /* [rows, n]: what a residual keeps between its read and its write */
    struct rows ngram_embeddings;     /* [rows, the layout's ngram_width] */
    struct rows selected, candidates; /* the ids that the latest indexers chose */
    sl_token *tokens;                 /* [rows], on the host */
    buffer *mailbox;                  /* on the host; NULL unless the CPU may run some of a GPU's experts */
    bool host_waits;                  /* for those experts, so that the GPU need not */
    struct kv_stream_cursor kv_stream;
};

/* Scratch. The forward pass takes back what a block has taken when the block returns. */
void *pass_host(struct pass *pass, uint64_t count, size_t size);
struct rows pass_rows(struct pass *pass, uint32_t count, uint32_t width);
buffer *pass_bytes(struct pass *pass, uint64_t bytes);
/* Rows that feed a matmul, with a workspace in which the device quantizes them. */
struct matmul_input pass_input(struct pass *pass, uint32_t count, uint32_t width);
buffer *pass_workspace(struct pass *pass, uint32_t count, uint32_t width);

struct scratch_mark {
    uint64_t device, host;
};

static inline struct scratch_mark pass_mark(const struct pass *pass)
{
    return (struct scratch_mark){pass->device_scratch.used, pass->host_scratch.used};
}

/* Gives back all the scratch that was taken since the mark. */
static inline void pass_rewind(struct pass *pass, struct scratch_mark mark)
{
    pass->device_scratch.used = mark.device;
    pass->host_scratch.used = mark.host;
}

/* Copies contiguous rows to the host, and waits for them. */
void pass_read(struct pass *pass, float *to, struct rows rows);

/* RMSNorm with the model's epsilon. An empty gain stands for ones. */
void pass_rms_norm(struct pass *pass, struct rows output, struct rows input, struct vector gain);

/* normed = RMSNorm(hidden). With an empty gain there is no norm, and it copies the rows. */
void pass_norm_input(struct pass *pass, struct vector gain);

/* RMSNorm over each `width` columns of contiguous rows. The gain may be empty, or has a value for every
 * column. */
void pass_group_norm(struct pass *pass, struct rows output, struct rows input, uint32_t width,
                     struct vector gain);

/* A vector as `count` equal rows. */
struct rows pass_broadcast(const struct pass *pass, struct vector vector, uint32_t count);

/* Adds row `index` of `biases`, which is [n, rows.width] or empty, to each row. */
void pass_add_bias(struct pass *pass, struct rows rows, struct vector biases, uint64_t index);

struct projection {
    const struct matrix *matrix; /* [out, in]. A matrix that the layer lacks has no rows, and is skipped */
    struct rows output;          /* [rows, out] */
};

/* output = input @ matrix^T + bias for each projection, slab by slab as the store delivers them. Matrices
 * must be projected in the order in which they were bound. */
bool project(struct pass *pass, struct matmul_input *input, const struct projection *projections,
             size_t count);

static inline bool project_one(struct pass *pass, struct matmul_input *input, const struct matrix *matrix,
                               struct rows output)
{
    return project(pass, input, &(struct projection){matrix, output}, 1);
}

/* Like project_one, but it may be called out of order, and never waits for I/O. It returns false, having done
 * nothing, if the matrix is not resident. */
bool project_if_resident(struct pass *pass, struct matmul_input *input, const struct matrix *matrix,
                         struct rows output);

/* A projection in which each head has a matrix of its own. */
struct head_projection {
    const struct matrix *stack; /* [heads, n, columns] */
    uint32_t heads;
    uint32_t first, rows;      /* the part of each head's n rows that is used */
    bool transposed;           /* those rows stand for the input's columns */
    struct rows input, output; /* [rows * heads, width] */
    buffer *workspace;         /* from pass_head_workspace */
};

buffer *pass_head_workspace(struct pass *pass, uint32_t heads, uint32_t width);
bool project_heads(struct pass *pass, const struct head_projection *projection);
