/* The time of a model's pass against its rows: the online correction of the cost model, learned from the
 * passes that the model runs anyway.
 *
 * It is a Kalman filter over the logarithm of the time: its level at one row, and its rise from each knot to
 * the next. So a machine that slows down moves the whole curve, and a pass of 8 rows says something of 6 and
 * 12. Uncertainty grows back where nothing is measured, which makes the engine try other sizes again. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What the cost model expects of a pass of one row, in seconds, and how that grows with the rows. */
struct latency_prior {
    double busy;        /* computing */
    double row_share;   /* the share of `busy` that each further row adds */
    double dense_reads; /* reading streamed dense weights: the same for any rows, and hidden by computing */
    double misses;      /* reading experts */
    double miss_growth; /* the power of the rows by which `misses` grows */
};

double latency_prior_seconds(struct latency_prior prior, double rows);

struct pass_timing {
    uint32_t rows;
    double seconds, waited; /* in all, and waiting for the disk */
};

enum { CURVE_KNOTS = 14, CURVE_ROW_LIMIT = 129 };

struct latency_curve {
    struct latency_prior prior;
    uint32_t passes;
    double noise; /* the variance of a pass about the curve */
    double mean[CURVE_KNOTS], covariance[CURVE_KNOTS][CURVE_KNOTS];
};

/* The prior need only be roughly right: the first pass puts it to scale. */
void curve_init(struct latency_curve *curve, struct latency_prior prior);
void curve_observe(struct latency_curve *curve, struct pass_timing timing);

/* Keeps the estimates and trusts them less, for when conditions have changed. A `share` of 1 resets the
 * uncertainty to that of a new curve. */
void curve_doubt(struct latency_curve *curve, double share);

/* Fills in seconds[1] to seconds[CURVE_ROW_LIMIT], lower by `optimism` standard deviations. */
void curve_predict(const struct latency_curve *curve, double optimism, double *seconds);
