/* The arguments of the CUDA kernels. Each kernel takes one of these structs by value. Both C and CUDA include
 * this file. */
#pragma once

#include "backend/activations.h"
#include "backend/attention.h"
#include "backend/experts.h"
#include "backend/recurrence.h"
#include "backend/selection.h"
#include "backend/streams.h"
#include "base/dtype.h"

/* X(kernel, threads in a block, blocks that an SM should hold or 0 for any, argument struct) */
#define EACH_KERNEL(X)                                                                                       \
    X(run_row_ops, 1024, 0, row_op_list)                                                                     \
    X(run_chain, 512, 0, chain_args)                                                                         \
    X(matvec_quantized, 256, 4, matmul_list)                                                                 \
    X(matmul_quantized, 256, 2, matmul_list)                                                                 \
    X(matmul_fp8, 256, 2, matmul_list)                                                                       \
    X(matvec_float, 256, 0, matmul_list)                                                                     \
    X(matvec_float_split, 256, 2, matmul_list)                                                               \
    X(matmul_float, 256, 0, matmul_list)                                                                     \
    X(matmul_float_wide, 128, 2, matmul_list)                                                                \
    X(matmul_transposed, 256, 0, matmul_list)                                                                \
    X(dequantize_rows, 128, 0, dequantize_list)                                                              \
    X(route_rows, 256, 0, route_args)                                                                        \
    X(sort_assignments, 1024, 0, sort_args)                                                                  \
    X(activate_experts, 256, 0, activate_args)                                                               \
    X(prepare_heads, 128, 0, heads_args)                                                                     \
    X(attention_128, 128, 0, attention_args)                                                                 \
    X(attention_256, 128, 0, attention_args)                                                                 \
    X(attention_576, 128, 0, attention_args)                                                                 \
    X(attention_wide, 256, 0, attention_args)                                                                \
    X(attention_combine, 128, 0, attention_args)                                                             \
    X(causal_conv1d, 128, 0, conv1d)                                                                         \
    X(ssm_scan_heads, 128, 0, ssm_scan)                                                                      \
    X(pool_scan_columns, 128, 0, pool_scan)                                                                  \
    X(score_entries, 128, 0, index_args)                                                                     \
    X(select_blocks, 1024, 0, selection)                                                                     \
    X(gather_entries, 128, 0, gather_args)                                                                   \
    X(mix_stream_columns, 128, 0, stream_mix)                                                                \
    X(sinkhorn_rows, 32, 0, sinkhorn)                                                                        \
    X(slice_maxima, 1024, 0, top_k_args)                                                                     \
    X(top_k, 1024, 0, top_k_args)

#define NAME_KERNEL(name, threads, blocks, type) KERNEL_##name,
enum kernel { EACH_KERNEL(NAME_KERNEL) KERNELS };
#define NAME_THREADS(name, threads, blocks, type) THREADS_##name = (threads),
enum { EACH_KERNEL(NAME_THREADS) };

struct launch_grid {
    uint32_t x, y, z;
};

/* A kernel that has one ends by writing `serial` to `word`, in the host's memory. */
struct host_signal {
    volatile uint64_t *word;
    uint64_t serial;
};

enum { WARP = 32, CACHE_LINE = 128 };

/* The most blocks along y or z. */
enum { GRID_LIMIT = 65535 };

/* Row operations are small, so one launch runs a list of them. A warp takes one item, which is a piece of a
 * row: PIECE columns unless the kind says otherwise. */

enum { PIECE = 128, ROW_OP_LIMIT = 8, ROW_OP_WARPS = 32, ROW_OP_WORDS = 20 };

enum row_op_kind {
    ROW_WRITE,      /* output = words */
    ROW_COPY,       /* with no input, it writes zeros */
    ROW_COPY_BYTES, /* the widths count bytes */
    ROW_RMS_NORM,   /* a row is one piece, and `vector` is the weight */
    ROW_SCALE,      /* by *vector, or else by float_arg */
    ROW_SOFTCAP,
    ROW_ADD,
    ROW_GLU,           /* `input` is the gate */
    ROW_SUBTRACT_MEAN, /* a piece is a whole row, here and in the next two */
    ROW_SOFTMAX,
    ROW_DOT,
    ROW_XIELU,    /* the four parameters are at `input`, `other`, `vector` and `indices` */
    ROW_MODULATE, /* `other` has the gains, and `vector` the base */
    ROW_TO_BF16,
    ROW_ROPE,     /* `input` is cos_sin, and int_arg the style */
    ROW_QUANTIZE, /* a piece is a super-block, and int_arg is whether it has one scale */
    ROW_KV_STORE, /* `input` and `other` are the keys and values of the slots from int_arg on */
    ROW_KV_MOVE,  /* int_arg is to * PAGE_TOKENS + from */
};

/* The GPU's layout of one side of a head in a KV page. With 16 bits it is f16 [PAGE_TOKENS, width]. Otherwise
 * it is codes [PAGE_TOKENS, width], with the even 4-bit ones in the low nibbles, and then scales f16
 * [PAGE_TOKENS, width / KV_GROUP]. `width` is kv_padded_dim. */
struct gpu_kv_layout {
    uint32_t side_bytes;
    uint16_t head_dim, width, heads;
    uint8_t bits, sides;
};

struct row_op {
    uint8_t kind;
    uint8_t phase;       /* it waits for earlier phases, which only a launch of one block can do */
    uint32_t pieces;     /* in each row */
    uint32_t items;      /* in all rows */
    uint32_t first_item; /* within its phase */
    uint32_t int_arg;
    struct rows output;
    union {
        struct {
            struct rows input, other;
            const float *vector;
            const uint32_t *indices;
            union {
                float float_arg;
                struct gpu_kv_layout kv;
                struct mlp_activation activation;
            };
        };
        uint32_t words[ROW_OP_WORDS];
    };
};

struct row_op_list {
    uint32_t count, phases;
    struct host_signal signal; /* only for a launch of one block */
    struct row_op ops[ROW_OP_LIMIT];
};

/* A chain of steps on the same rows. All but `value` are optional. */

enum { CHAIN_ADDS = 2, CHAIN_WRITES = 6 };

struct chain_write {
    uint32_t *to;
    uint32_t count, words[ROW_OP_WORDS];
};

struct chain_args {
    struct rows value; /* the first step's input, or the output of `combine` */
    struct moe_combine combine;
    uint32_t *gave_up; /* set, in the host's memory, if its flag is not raised in `patience` nanoseconds */
    uint64_t patience;
    struct {
        struct rows sum;
        float factor;
    } adds[CHAIN_ADDS];
    uint32_t add_count;
    float epsilon;
    const float *weight;
    struct rows normed, quantized;
    bool one_scale;
    uint32_t write_count; /* these have nothing to do with the rows, and only share the launch */
    struct chain_write writes[CHAIN_WRITES];
};

/* The longest key of a recurrent layer, whose state must fit in registers. */
enum { STATE_DIM_LIMIT = 256 };

/* Matmuls */

enum {
    GROUP = 32,
    SUPER_COLUMNS = 256,
    PARTIAL_SUMS = 8,
    MATVEC_INPUTS = 8, /* the most for which quantized weights take the matvec kernel */
    /* The weight rows and inputs that a block takes. */
    TILE_ROWS = 64,
    TILE_INPUTS = 128,
    FLOAT_MATVEC_ROWS = 16,
    FLOAT_MATVEC_INPUTS = 8,
    SPLIT_OUTPUTS = FLOAT_MATVEC_ROWS * FLOAT_MATVEC_INPUTS,
    SPLIT_BAND_LIMIT = 128, /* in one launch of matvec_float_split */
    FLOAT_TILE_ROWS = 32,
    FLOAT_WIDE_ROWS = 64,
    FLOAT_TILE_INPUTS = 64,
    TRANSPOSED_COLUMNS = 256,
    TRANSPOSED_INPUTS = 4,
    TILE_LIST_BYTES = 12 * TILE_INPUTS, /* the addresses of a tile's inputs, and the rows of its outputs */
    MATMUL_LIMIT = 8,                   /* in one launch */
    DEQUANTIZE_LIMIT = 32,
};

/* A super-block of a quantized input. Its size also spreads a tile's rows over the banks of shared memory. */
struct gpu_q8_block {
    /* The words of a group's first and last 16 columns alternate, as the tensor cores take them. */
    uint32_t words[SUPER_COLUMNS / GROUP][GROUP / 4];
    float scales[SUPER_COLUMNS / GROUP];
    int16_t sums[SUPER_COLUMNS / 16];
    int8_t sum_parts[4][2][4]; /* for the tensor cores: four sums' low seven bits, and then their rest */
};

/* What a type's terms are made of. See kernels/matmul/matmul.cuh. */
enum terms {
    TERMS_SUPER,       /* a super-block, with an integer scale and min for each group */
    TERMS_SUPER_SPLIT, /* or for each half of a group */
    TERMS_SMALL,       /* a group with a float scale */
    TERMS_SMALL_MINS,  /* and a float min */
    TERMS_NVFP4,
    TERMS_FP8,
    TERMS_FLOAT,
};

#ifdef __cplusplus
#define CONSTANT constexpr
#else
#define CONSTANT
#endif

HOST_DEVICE CONSTANT enum terms terms_of(unsigned type)
{
    if (type <= DTYPE_BF16)
        return TERMS_FLOAT;
    if (type == DTYPE_FP8 || type == DTYPE_F8_E4M3)
        return TERMS_FP8;
    if (type == DTYPE_NVFP4 || type == DTYPE_FP4_16)
        return TERMS_NVFP4;
    if (type == DTYPE_Q4_K || type == DTYPE_Q5_K || type == DTYPE_IQ4_XS || type == DTYPE_IQ3_S ||
        type == DTYPE_IQ3_XXS || type == DTYPE_IQ2_XXS || type == DTYPE_IQ1_S)
        return TERMS_SUPER;
    if (type == DTYPE_Q2_K || type == DTYPE_Q3_K || type == DTYPE_Q6_K || type == DTYPE_IQ2_S ||
        type == DTYPE_IQ2_XS || type == DTYPE_IQ1_M)
        return TERMS_SUPER_SPLIT;
    bool has_mins =
        type == DTYPE_Q4_1 || type == DTYPE_Q5_1 || (type >= DTYPE_AFFINE_2 && type <= DTYPE_AFFINE_8);
    return has_mins ? TERMS_SMALL_MINS : TERMS_SMALL;
}

HOST_DEVICE CONSTANT bool has_super_blocks(unsigned terms)
{
    return terms <= TERMS_SUPER_SPLIT;
}

/* A type's tables from backend/codebooks.h. A grid's levels have its zero point added. */
struct gpu_codebook {
    uint32_t levels[4];
    uint16_t grid[2048];
    float unit, zero_point;
};

struct matrix_view {
    const uint8_t *data, *scales, *biases; /* the planes */
    const struct gpu_codebook *codebook;
    uint32_t rows, columns, row_bytes;
    uint32_t group_rows, skipped_rows, scale_stride; /* zero, unless the scales lie apart */
    uint16_t super_bytes;                            /* of SUPER_COLUMNS weights */
    uint8_t type, terms, scale_type, group_shift, factor;
    bool aligned; /* the weights and any float input can be read 16 bytes at a time */
};

/* Up to a block's worth of one expert's assignments, as places in `order`. */
struct expert_tile {
    uint32_t expert, first, count;
};

/* For experts, a block finds its weights in the table. With few rows each assignment has a block of its own.
 * Otherwise they are sorted by expert, and a block takes a tile. */
struct expert_groups {
    const struct loaded_expert *table;
    const uint32_t *ids, *order;
    const struct expert_tile *tiles;
    uint32_t experts;
    bool settled; /* all these were written before the previous kernel began */
};

/* How an expert's `inner` follows from its gate and up. */
struct inner_args {
    struct mlp_activation activation;
    struct gate_up_layout layout;
    uint32_t size;
    const float *biases[2], *weights;
};

/* Only a matvec of quantized weights has a choice. */
enum input_form { INPUT_FLOATS, INPUT_QUANTIZED, INPUT_GATE_UP };

/* What a block of a matvec takes at once, and where in shared memory it keeps what follows the stage. */
struct matvec_shape {
    uint32_t rows; /* a power of two */
    uint32_t columns;
    uint16_t input_offset, terms_offset, term_pitch;
};

struct matmul_args {
    struct matrix_view weights;
    const uint8_t *input;
    float *output;
    uint32_t inputs, input_bytes, output_stride;
    struct matvec_shape matvec;
    uint16_t pitch; /* of the rows of staged weights */
    uint8_t input_form;
    uint8_t matrix; /* which of an expert's */
};

struct matmul_list {
    uint32_t tile_inputs; /* that a block takes */
    uint32_t fan_out;     /* if above one, so many consecutive outputs have the same input */
    struct expert_groups groups;
    struct inner_args inner;
    float *partial_sums; /* matvec_float_split's: [bands, PARTIAL_SUMS, SPLIT_OUTPUTS] */
    uint32_t *finished;  /* and its counts of blocks, [bands], which are zero between launches */
    struct matmul_args matmuls[MATMUL_LIMIT];
};

struct dequantize_args {
    struct matrix_view weights;
    struct rows output;
};

struct dequantize_list {
    struct dequantize_args matrices[DEQUANTIZE_LIMIT];
};

/* Mixtures of experts */

struct route_args {
    struct route route;
    struct host_signal signal;
    uint32_t *finished; /* counts the blocks, and ends at zero again */
};

struct sort_args {
    struct expert_groups groups;
    uint32_t assignments, tile_inputs, tile_limit;
};

struct activate_args {
    struct expert_groups groups;
    struct inner_args inner;
    struct rows gate_up, output;
    bool quantizes, one_scale;
};

/* Attention. A block takes a query tile, which is up to TILE_QUERIES queries of one span, for one KV head. */

enum { WIDE_TILE_QUERIES = 128, TILE_QUERIES = 16, NARROW_HEAD = 128, WIDE_HEAD = 256, STATS_FLOATS = 4 };

#define NO_TREE_SLOTS UINT32_MAX

/* An attn_span, with indices in place of its pointers. */
struct span_view {
    uint32_t row, count, position, slot, fork, streamed, floor, horizon;
    uint32_t first_tile, padding;
    uint32_t pages, tree_slots; /* where its entries start in the arrays of attention_args */
};

struct attention_args {
    const struct span_view *spans;
    const uint8_t *const *pages;
    const uint32_t *tree_slots;
    uint32_t span_count;
    uint32_t tile_size; /* TILE_QUERIES, or WIDE_TILE_QUERIES for attention_wide */
    bool table_ready;   /* those three arrays were written before the previous kernel began */
    uint64_t offset;
    struct gpu_kv_layout kv;
    uint32_t group, window; /* `group` query heads share a KV head */
    bool chunked;
    float scale;
    struct rows queries, output, softmax_state;
    const float *sinks;
    const uint8_t *chunk; /* a kv_chunk's pages, one after another; or NULL */
    uint32_t chunk_start, chunk_end;
    struct kv_gather gather; /* unused if it has no rows */

    /* Partial results, [blocks, splits, tile_queries, kv.width + STATS_FLOATS]. Either each page is a split,
     * as in flash decoding, or one split has all the pages. */
    float *states;
    uint32_t first_block, splits, tile_queries;
};

/* Of `attention` it needs the spans, the pages, the layout and the queries. */
struct heads_args {
    struct attention_args attention;
    struct rows keys, values, cos_sin;
    const float *query_norm, *key_norm;
    float epsilon;
    enum rope_style style;
};

/* Sparse attention. The host arrays in these have been copied to the GPU. */

enum {
    SCORE_TILES = 8,
    WARP_ENTRIES = 8 * SCORE_TILES,
    BLOCK_ENTRIES = THREADS_score_entries / WARP * WARP_ENTRIES,
};

struct index_args {
    struct index_scores index;
    struct visible_range entries;
};

struct gather_args {
    struct kv_gather gather;
    struct gpu_kv_layout kv; /* of the gathered pages */
};

/* Top-k. device.h says what it finds. */

enum { TOP_K_BUCKETS = TOP_K_LIMIT, TOP_K_SLICES = 16 };

struct top_k_entry {
    uint32_t column;
    float value;
};

struct top_k_result {
    uint32_t count; /* above TOP_K_CAPACITY, the search has failed */
    uint32_t padding;
    struct top_k_entry entries[TOP_K_CAPACITY];
};

struct top_k_args {
    const float *row;
    uint32_t width, k;
    float *maxima; /* [TOP_K_SLICES, threads] */
    struct top_k_result *result;
};
