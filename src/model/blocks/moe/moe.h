/* What the parts of an MoE block share. moe.c is the block, router.c picks the experts, dispatch.c gets them
 * run, and cpu_share.c has the CPU run some beside a GPU. */
#pragma once

#include "model/blocks/block.h"

struct moe_scratch {
    struct rows logits, choices;         /* [rows, experts] */
    struct rows shared_gate;             /* [rows, 1] */
    struct matmul_input latent;          /* [rows, latent_size] */
    struct matmul_input lookahead_input; /* [1, hidden_size] */
    struct expert_run run;               /* with the routing; its shape and input are left to dispatch.c */
    struct routing guess;                /* a later layer's, for prefetching */
    struct routing report;               /* on the host, for an asynchronous device */
    bool *chosen;                        /* on the host, [experts]: those that the CPU runs beside it */
};

/* The arrays of a run with room for so many assignments, and its routing. */
struct expert_run moe_take_run(struct pass *pass, const struct layer *layer, uint32_t assignments);

/* `vectors` are the model's, in the memory of the device that runs the experts; or NULL to leave out the
 * biases. */
struct expert_shape moe_expert_shape(const struct pass *pass, const struct layer *layer,
                                     const buffer *vectors);

/* router.c */

/* Fills in the logits, and the shared expert's gate. */
bool router_logits(struct pass *pass, const struct layer *layer, const struct moe_scratch *s);

/* The operation that turns the logits into `routing`. A layer that routes by token gets its ids now. */
struct route router_prepare(struct pass *pass, const struct layer *layer, const struct moe_scratch *s,
                            struct routing routing);

/* Has the store prefetch each row's likeliest k experts of a layer that is yet to run. It overwrites `input`.
 */
void router_predict(struct pass *pass, const struct layer *layer, const struct moe_scratch *s,
                    struct matmul_input input, enum prefetch_level level, uint32_t k);

/* dispatch.c */

/* With up to this many rows, a GPU's layer takes microseconds and every round trip counts. */
enum { FEW_ROWS = 32 };

struct dispatch {
    struct pass *pass;
    const struct layer *layer;
    const struct moe_scratch *scratch;
    struct expert_shape shape;
    struct expert_run run;
    const buffer *table; /* of the cached experts, if the device runs those unasked */
    bool has_all;        /* the table has every expert, so the host has no part in the layer */
    fence reported;

    /* The CPU's part. `shares` is whether it may have one. */
    bool shares;
    struct expert_shape cpu_shape;
    struct expert_run cpu_run;
    struct matmul_input cpu_input;
    uint32_t cpu_assignments;
};

/* A layer's steps, between which the block enqueues its own work. `input` is the experts'; on an asynchronous
 * device it must be ready for dispatch_route, and otherwise for dispatch_finish, which fills in the outputs.
 */
void dispatch_begin(struct dispatch *d, struct pass *pass, const struct layer *layer,
                    const struct moe_scratch *s, struct matmul_input *input);
void dispatch_route(struct dispatch *d);
bool dispatch_request(struct dispatch *d);
bool dispatch_finish(struct dispatch *d);

/* cpu_share.c */

/* Lays out the mailbox for the layer, and sets `shares` if the CPU can run its experts. */
void cpu_share_begin(struct dispatch *d);

/* After the request: takes the CPU's share of the misses, and gets it their inputs. */
void cpu_share_choose(struct dispatch *d);

bool cpu_share_is_waiting(const struct dispatch *d);

/* Starts the experts that are in memory by now, unless the CPU is busy. */
bool cpu_share_advance(struct dispatch *d, bool *started);

/* Makes the sum take the CPU's outputs, once they are there. All the CPU's experts must have started. */
void cpu_share_receive(const struct dispatch *d, struct moe_combine *combine);
