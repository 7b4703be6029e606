/* A full-screen view on the terminal, redrawn a frame at a time. */
#pragma once

#include <stdbool.h>
#include <termios.h>

#include "common/error.h"

enum screen_style {
    SCREEN_PLAIN,
    SCREEN_BOLD,
    SCREEN_HEADING,
    SCREEN_WARNING
};

struct screen {
    struct termios before;
    bool has_keys;
    int rows, columns;
    int lines; /* Asked for in this frame, whether or not they fit. */
};

/* Standard output must be a terminal. */
int screen_open(struct screen *screen, struct error *err);
void screen_close(const struct screen *screen); /* Leaves the terminal as it was. */

void screen_frame_begin(struct screen *screen);

/* Escaped as a whole, and cut to the terminal's width. */
void screen_line(struct screen *screen, enum screen_style style, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Like screen_line, but a long text goes on in the next lines. */
void screen_paragraph(struct screen *screen, enum screen_style style, int indent, const char *text);

/* Shows the frame until a key is pressed, the terminal changes size or the time is up. False means that the
 * user wants to leave. */
bool screen_frame_show(struct screen *screen, int timeout_ms);
