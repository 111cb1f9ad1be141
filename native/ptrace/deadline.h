/* The helper's own life is limited, so that it can never hold the target for long. */
#pragma once

/* From now, the kernel kills the helper after DEADLINE_SECONDS, and so lets the target go. */
#define DEADLINE_SECONDS 3
void renew_deadline(void);
