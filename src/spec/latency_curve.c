#include "spec/latency_curve.h"

#include <math.h>
#include <stdlib.h>

static const uint32_t knots[CURVE_KNOTS] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, CURVE_ROW_LIMIT};

/* Standard deviations before any pass: of the level, and of a rise as a power of the rows. Errors in
 * neighbouring rises go together. */
static const double LEVEL_DOUBT = 0.3, RISE_DOUBT = 0.2, RISE_CORRELATION = 0.8;
static const double FIRST_NOISE = 0.15, LEAST_NOISE = 0.03, DOUBT_A_PASS = 0.005;

/* The most that the time rises, as a power of the rows: hardly worse than running them one by one. */
static const double STEEPEST = 1.2;

/* The fourth-power norm is a maximum with a rounded corner, where arithmetic and reads overlap in part. */
double latency_prior_seconds(struct latency_prior prior, double rows)
{
    double busy = prior.busy * (1 + prior.row_share * (rows - 1));
    return pow(pow(busy, 4) + pow(prior.dense_reads, 4), 0.25) + prior.misses * pow(rows, prior.miss_growth);
}

static double width_below(size_t knot)
{
    return log((double)knots[knot] / knots[knot - 1]);
}

void curve_doubt(struct latency_curve *curve, double share)
{
    double deviations[CURVE_KNOTS] = {LEVEL_DOUBT}, correlations[CURVE_KNOTS] = {1};
    for (size_t i = 1; i < CURVE_KNOTS; i++) {
        deviations[i] = RISE_DOUBT * width_below(i);
        correlations[i] = correlations[i - 1] * RISE_CORRELATION;
    }
    for (int i = 0; i < CURVE_KNOTS; i++)
        for (int j = 0; j < CURVE_KNOTS; j++) {
            bool independent = (i == 0) != (j == 0); /* the level and a rise */
            double initial = independent ? 0 : deviations[i] * deviations[j] * correlations[abs(i - j)];
            curve->covariance[i][j] += share * (initial - curve->covariance[i][j]);
        }
}

void curve_init(struct latency_curve *curve, struct latency_prior prior)
{
    *curve = (struct latency_curve){prior, .noise = FIRST_NOISE * FIRST_NOISE};
    for (size_t i = 0; i < CURVE_KNOTS; i++)
        curve->mean[i] = log(latency_prior_seconds(prior, knots[i]) /
                             (i ? latency_prior_seconds(prior, knots[i - 1]) : 1));
    curve_doubt(curve, 1);
}

/* A pass shows how long it computed. It shows how long the disk took only if it had to wait. */
static struct latency_prior put_to_scale(struct latency_prior prior, struct pass_timing timing)
{
    double busy = fmax(timing.seconds - timing.waited, timing.seconds / 1000);
    double disk = prior.dense_reads + prior.misses * pow(timing.rows, prior.miss_growth);
    double took = prior.dense_reads > 0 ? timing.seconds : timing.waited;
    double factor = disk > 0 ? took / disk : 1;
    if (timing.waited < timing.seconds / 50)
        factor = fmin(factor, 1);
    prior.busy = busy / (1 + prior.row_share * (timing.rows - 1));
    prior.dense_reads *= factor;
    prior.misses *= factor;
    return prior;
}

/* The logarithm of the time at some rows, with its variance and its covariance with each of the terms. */
struct curve_estimate {
    double value, variance, covariance[CURVE_KNOTS];
};

static struct curve_estimate estimate_at(const struct latency_curve *curve, uint32_t rows)
{
    double parts[CURVE_KNOTS] = {1};
    for (size_t i = 1; i < CURVE_KNOTS && rows > knots[i - 1]; i++)
        parts[i] = rows >= knots[i] ? 1 : log((double)rows / knots[i - 1]) / width_below(i);
    struct curve_estimate estimate = {0};
    for (size_t i = 0; i < CURVE_KNOTS; i++) {
        for (size_t j = 0; j < CURVE_KNOTS; j++)
            estimate.covariance[i] += curve->covariance[i][j] * parts[j];
        estimate.value += curve->mean[i] * parts[i];
        estimate.variance += estimate.covariance[i] * parts[i];
    }
    return estimate;
}

void curve_observe(struct latency_curve *curve, struct pass_timing timing)
{
    timing.seconds = fmax(timing.seconds, 1e-9);
    if (!curve->passes)
        curve_init(curve, put_to_scale(curve->prior, timing));
    if (curve->passes < UINT32_MAX)
        curve->passes++;
    curve_doubt(curve, DOUBT_A_PASS);

    struct curve_estimate expected = estimate_at(curve, timing.rows);
    double spread = expected.variance + curve->noise, most = 3 * sqrt(spread);
    /* The innovation is clipped, so that one interrupted pass cannot undo all the others. */
    double surprise = fmin(fmax(log(timing.seconds) - expected.value, -most), most);
    for (size_t i = 0; i < CURVE_KNOTS; i++) {
        curve->mean[i] += expected.covariance[i] / spread * surprise;
        if (i)
            curve->mean[i] = fmin(fmax(curve->mean[i], 0), STEEPEST * width_below(i));
        for (size_t j = 0; j < CURVE_KNOTS; j++)
            curve->covariance[i][j] -= expected.covariance[i] * expected.covariance[j] / spread;
    }
    curve->noise *= 0.95 + 0.05 * surprise * surprise / spread;
    curve->noise = fmin(fmax(curve->noise, LEAST_NOISE * LEAST_NOISE), 1);
}

void curve_predict(const struct latency_curve *curve, double optimism, double *seconds)
{
    double value = 0, variance = 0;
    for (size_t i = 0; i < CURVE_KNOTS; i++) {
        /* The estimate at a knot is that at the one below, plus one whole term. */
        value += curve->mean[i];
        variance += curve->covariance[i][i];
        for (size_t j = 0; j < i; j++)
            variance += 2 * curve->covariance[i][j];
        double here = exp(value - optimism * sqrt(fmax(variance, 0)));
        uint32_t below = i ? knots[i - 1] : 0;
        /* Optimism grows with the uncertainty, and must not make a further row look free. */
        here = i ? fmax(here, seconds[below] * (1 + 0.02 * width_below(i))) : here;
        double slope = i ? (here - seconds[below]) / (knots[i] - below) : 0;
        for (uint32_t rows = knots[i]; rows > below; rows--)
            seconds[rows] = here - slope * (knots[i] - rows);
    }
}
