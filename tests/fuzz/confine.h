/* Keeps the daemon's code to the temporary folder and to a small budget, whatever an input asks for. */
#pragma once

/* Brings up the sources and the workers. */
void confine_start(void);

/* Once all is closed, no memory may still count against the budget. */
void confine_check_idle(void);
