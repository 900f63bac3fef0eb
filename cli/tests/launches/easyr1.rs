//! EasyR1, and images.
