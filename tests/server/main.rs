//! The server from outside: over HTTP, and from the command line.

mod access;
mod architectures;
mod commands;
mod detection;
mod formats;
mod layers;
mod loading;
mod operations;
mod prompts;
mod requests;
mod settings;
mod streams;
mod structured;
mod support;
mod training;
mod truth;
