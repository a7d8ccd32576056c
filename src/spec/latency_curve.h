/* The time of a model's pass against its rows, learned from the passes that it runs anyway.
 *
 * It is a Kalman filter over the logarithm of the time: its level at one row, and its rise from each knot to
 * the next. So a machine that slows down moves the whole curve, and a pass of 8 rows says something of 6 and
 * 12. Doubt grows back where nothing is measured, which is what makes the engine try other sizes again. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What physics expects of a pass of one row, in seconds. */
struct latency_prior {
    double busy;        /* computing */
    double row_share;   /* of that, which each further row adds */
    double dense_reads; /* reading streamed dense weights: the same for any rows, and hidden by computing */
    double misses;      /* reading experts, of which further rows want more */
};

double latency_prior_seconds(struct latency_prior shape, double rows);

struct pass_timing {
    uint32_t rows;
    double seconds, waited; /* the second is for the disk */
};

enum { CURVE_KNOTS = 14, CURVE_ROW_LIMIT = 129 };

struct latency_curve {
    struct latency_prior shape;
    uint32_t passes;
    double noise; /* the variance of a pass about the curve */
    double mean[CURVE_KNOTS], covariance[CURVE_KNOTS][CURVE_KNOTS];
};

/* The shape need only be roughly right: the first pass puts it to scale. */
void curve_init(struct latency_curve *curve, struct latency_prior shape);
void curve_observe(struct latency_curve *curve, struct pass_timing timing);

/* For when conditions have changed: it keeps its estimates and trusts them less. `share` 1 is not at all. */
void curve_doubt(struct latency_curve *curve, double share);

/* Fills in seconds[1] to seconds[CURVE_ROW_LIMIT], lower by `optimism` standard deviations. */
void curve_predict(const struct latency_curve *curve, double optimism, double *seconds);
