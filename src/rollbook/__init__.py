from rollbook.episodes.tracker import Tracker
