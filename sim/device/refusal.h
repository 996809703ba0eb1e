/* Why a control command fails. The kernel gives a bare errno; the model also keeps a reason for the run's report. */
#ifndef SIM_DEVICE_REFUSAL_H
#define SIM_DEVICE_REFUSAL_H

#define MAX_REASON 160

/* Like errno, the reason belongs to the calling thread. Empty if the command's handler gave none. */
extern __thread char sim_refusal_reason[MAX_REASON];

/*
 * Sets the reason. Name the limit and its value, as in "the card's max_qp of 256 ran out", and leave out what differs
 * between calls: failures with the same reason are reported as one.
 */
__attribute__((cold, format(printf, 1, 2))) void sim_refusal_explain(const char *format, ...);

/* For `return sim_refuse(ENOMEM, ...)`. */
#define sim_refuse(error, ...) (sim_refusal_explain(__VA_ARGS__), (error))

#endif
